from draftmill.cli import main

raise SystemExit(main())
