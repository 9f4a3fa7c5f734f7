import json
import subprocess
import sys

from tests.support.project import write_jsonl

ROWS = ["One \x1b[2J", {"a": 1, "b": 2}, "One \x1b[2J", {"prompt": "Two", "tools": [{"name": "f"}]}]


def prompts(*arguments, options=()):
    command = [sys.executable, *options, "-m", "draftmill", "prompts", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_shows_what_was_read_and_what_was_set_aside(tmp_path):
    done = prompts(write_jsonl(tmp_path / "p.jsonl", ROWS))
    assert done.returncode == 0
    for words in ("user: One \\x1b[2J", "tools: f", "line 2: no prompt among", "line 3: the same prompt as line 1"):
        assert words in done.stdout
    assert "4 rows read = 2 kept + 2 set aside (1 duplicate, 1 unusable)" in done.stdout
    assert "A run would fail" in done.stdout


def test_json_has_one_line_a_prompt_and_nothing_heavy_is_imported(tmp_path):
    done = prompts(write_jsonl(tmp_path / "p.jsonl", ROWS), "--json", options=["-X", "importtime"])
    first, second = map(json.loads, done.stdout.splitlines())
    assert (list(first), second["messages"]) == (["id", "messages", "tools"], [{"role": "user", "content": "Two"}])
    assert "set aside: line 2" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"torch", "transformers", "prefect", "polars", "pyarrow"}


def test_keys_can_be_set_and_a_file_with_no_prompt_fails(tmp_path):
    file = write_jsonl(tmp_path / "p.jsonl", ROWS[1:2])
    assert [prompts(file, *more).returncode for more in ([], ["--set", "columns.prompt=a"])] == [1, 0]
    assert prompts(file, "--set", "colums.prompt=a").stderr == "draftmill: colums: unknown key; did you mean columns?\n"
    misspelt = prompts(file, "--set", "columns={prompt: a, system: bb}")
    assert (misspelt.returncode, misspelt.stderr) == (1, "draftmill: no row has the column bb, which `columns` names\n")


def test_it_names_the_files_and_the_last_questions_that_it_leaves_out(tmp_path):
    chat = [{"role": role, "content": str(n)} for n, role in enumerate(("user", "assistant", "user"))]
    write_jsonl(tmp_path / "log.jsonl", [{"messages": chat}])
    for name in ("ideas.txt", "README.md", "LICENSE", ".DS_Store"):
        (tmp_path / name).write_text(f"About {name}\n")
    shown = prompts(tmp_path).stdout
    assert "1 file(s) of the folder are not read: ideas.txt." in shown
    assert "1 conversation(s) end in a question" in shown
    chosen = prompts(tmp_path, "--set", "files='[il]*'", "--set", "turn=first").stdout
    assert ("About ideas.txt" in chosen, "Note: 1" in chosen) == (True, False)
