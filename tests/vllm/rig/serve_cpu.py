"""vLLM's own command line, on a CPU."""

import cpu_speed  # noqa: F401, isort: skip, since vLLM must not yet have imported what this replaces.
import cpu_shim  # noqa: F401

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
