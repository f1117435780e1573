"""The `hf-tts` command."""

import io
import json
import shutil
import sys
from dataclasses import fields

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_tts
from hf_tts.cli import build_parser, evaluate, main, method_flags, methods, models
from hf_tts.evaluation.tasks import BENCHMARKS
from hf_tts.thinking.formats import PRESETS
from tests import tiny

SHORT_ANSWER = ["--max-answer-tokens", "3", "--seed", "0"]


def test_run_shows_the_thought_marks_forced_text_and_ends_with_the_answer(saved, capsys):
    assert (
        main(["run", "q", "--model", saved, "--max-thinking-tokens", "30", "--answer-prefix", "\x1b!", *SHORT_ANSWER])
        == 0
    )
    output = capsys.readouterr().out
    assert output.startswith("⟦<think>\n⟧")
    assert "⟦\n</think>\n\n\\x1b!⟧" in output
    assert "\nAnswer (cut short): \\x1b!" in output
    assert "3 answer tokens" in output.splitlines()[-1]
    assert "\x1b" not in output


def test_run_as_json(saved, capsys):
    assert (
        main(["run", "q", "--model", saved, "--method", "sage", "--max-thinking-tokens", "6", "--json", *SHORT_ANSWER])
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["method"] == "Sage(max_thinking_tokens=6)"
    assert result["generated_tokens"] > len(result["token_ids"])


def run_json(capsys, saved, *arguments, status=0):
    assert main(["run", *arguments, "--model", saved, "--max-thinking-tokens", "8", *SHORT_ANSWER]) == status
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def set_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_run_passes_standard_input_the_system_message_and_the_sampling_flags(saved, monkeypatch, capsys):
    set_stdin(monkeypatch, "\ufeffline 1\r\nline 2\r\n")
    flags = "--min-p 0.2 --repetition-penalty 1.5 --presence-penalty 1 --no-repeat-ngram-size 2 --json"
    [result] = run_json(capsys, saved, "--system", "Be brief.", *flags.split())
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "line 1\nline 2"}]
    options = {"min_p": 0.2, "repetition_penalty": 1.5, "presence_penalty": 1, "no_repeat_ngram_size": 2}
    assert result["token_ids"] == generate_token_ids(saved, [chat], **options)[0]
    assert result["token_ids"] != generate_token_ids(saved, [chat], min_p=0.2)[0]


def generate_token_ids(saved, prompts, **options):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved), AutoTokenizer.from_pretrained(saved)
    method = hf_tts.BudgetForcing(max_thinking_tokens=8)
    results = hf_tts.generate(model, tokenizer, prompts, method, max_answer_tokens=3, seed=0, **options)
    return [result.best.token_ids for result in results]


def test_a_stop_string_ends_the_answer(saved, capsys):
    [unstopped] = run_json(capsys, saved, "q", "--json")
    stop_string = unstopped["token_texts"][unstopped["answer_start"]]
    [stopped] = run_json(capsys, saved, "q", "--json", "--stop", "unused", f"--stop={stop_string}")
    assert (unstopped["answer_tokens"], stopped["answer_tokens"], stopped["finished"]) == (3, 1, True)


def test_revision_applies_to_the_model_and_its_tokenizer_only(monkeypatch):
    revisions = []
    for cls in (AutoModelForCausalLM, AutoTokenizer):
        monkeypatch.setattr(cls, "from_pretrained", lambda name, **options: revisions.append(options.get("revision")))
    monkeypatch.setattr(models, "_requires_multimodal_class", lambda name, revision: False)  # it reads the Hub
    args = build_parser().parse_args(["run", "q", "--model", "owner/model", "--revision", "v2"])
    for name in ("owner/model", "owner/reward"):
        models.load_tokenizer(name, args)
        models.load_model(name, args)
    assert revisions == ["v2", "v2", None, None]


def test_a_failed_prompt_of_a_file_costs_no_other_its_result(saved, tmp_path, capsys):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "b"}]
    rows = [{"prompt": "a", "id": 7}, {"prompt": "x" * 5000}, {"prompt": ""}, {"prompt": chat}, {"prompt": "a"}]
    lines = [json.dumps(row) for row in rows]
    (tmp_path / "p.jsonl").write_text("\n".join([*lines[:3], '{"prompt": "truncated', *lines[3:]]))
    results = run_json(capsys, saved, "--prompts", str(tmp_path / "p.jsonl"), "--temperature", "1", status=1)
    assert [result["index"] for result in results] == list(range(6))
    assert results[0]["columns"] == {"id": 7}
    for result, cause in zip(results[1:4], ("too long", "has nothing under 'prompt'", "line 4")):
        assert cause in result["error"]
    expected = generate_token_ids(saved, ["a", chat, "a"], temperature=1.0)
    assert [result["token_ids"] for result in results if result["error"] is None] == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffa, b\r\n\r\nc\r\n"),
        ("-", "a, b\nc"),
        ("p.csv", 'Question\n"a, b"\nc\n'),
        ("p.tsv", "id\tprompt\n1\ta, b\n2\tc\n"),
    ],
)
def test_prompt_file_formats(saved, tmp_path, monkeypatch, capsys, name, text):
    monkeypatch.chdir(tmp_path)
    set_stdin(monkeypatch, text)
    (tmp_path / name).write_bytes(text.encode())
    assert [result["question"] for result in run_json(capsys, saved, "--prompts", name)] == ["a, b", "c"]


def test_options_belong_to_the_method_before_them():
    line = "eval t --max-thinking-tokens 0,8 --method budget-forcing --wait a --wait b --method sage --width 3"
    line += " --max-thinking-tokens 4 --votes 2"
    assert methods.build_methods(build_parser().parse_args(line.split())) == [
        hf_tts.BudgetForcing(max_thinking_tokens=0, wait=["a", "b"]),
        hf_tts.BudgetForcing(max_thinking_tokens=8, wait=["a", "b"]),
        hf_tts.MajorityVote(method=hf_tts.Sage(width=3, max_thinking_tokens=4), samples=2),
    ]


def test_flags_come_from_the_methods_fields_and_help_needs_no_torch(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    assert "--max-step-tokens N" in help_text
    assert "sage: How many rounds to allow." in help_text
    for cls in method_flags.get_builtin_methods().values():
        assert all(flag.help for flag in method_flags.get_flags(cls).values()), cls
        assert {field.name for field in fields(cls)} - set(method_flags.get_flags(cls)) <= {"reward", "score"}
    assert ", ".join(BENCHMARKS) == evaluate.TASKS
    assert models.FORMATS.replace(" or", ",") == ", ".join(PRESETS)
    assert (
        tiny.python("-c", "import sys, hf_tts.cli as c; c.build_parser(); print('torch' in sys.modules)") == "False\n"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run q --max-thinking-tokens -1", "--max-thinking-tokens must be an integer"),
        ("run q --width 2", "--width is not an option of --method budget-forcing"),
        ("run q --method token-conditional", "needs --tokens"),
        ("run q --format r1", "--format must be one of"),
        ("run q --min-p 2", "--min-p must be a number from 0 to 1"),
        ("run q --presence-penalty nan", "--presence-penalty must be"),
        ("run q --chat-template-kwargs low", "--chat-template-kwargs must be a JSON object"),
        ("run q --revision v1", "--revision needs a Hub id"),
        ("run --prompts empty.csv", "has no prompts"),
        ("run --prompts absent.txt", "absent.txt"),
        ("eval math5000", "unknown task"),
        ("eval empty.csv", "no problems"),
        ("eval notes.csv", "Set --answer-column"),
        ("eval notes.csv --answer-column notes --samples 0", "--samples must be"),
        ("sft --data notes.csv --out .", "is not empty"),
        ("rl --data notes.csv --out new --resume", "holds no checkpoint"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(saved, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "load_model", lambda *arguments: pytest.fail("the model was loaded"))
    (tmp_path / "empty.csv").touch()
    (tmp_path / "notes.csv").write_text("question,notes\na,b\n")
    assert main([*line.split(), "--model", saved]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert message in error


def test_a_users_method_brings_its_own_flags(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_method.py").write_text(
        "from dataclasses import dataclass\nimport hf_tts\n"
        "@dataclass(frozen=True, kw_only=True)\n"
        "class Hinted(hf_tts.Method):\n"
        "    hint: str\n    repeats: int = 1\n    width: float = 0.5\n    greedy: bool = True\n"
        "    async def run(self, root):\n"
        "        root.force(self.hint * self.repeats)\n"
        "        return [await root.answer(greedy=self.greedy)]\n"
    )
    line = "run q --method own_method:Hinted --hint ab --repeats 2 --width 1.5 --no-greedy --json"
    assert main([*line.split(), "--model", saved, *SHORT_ANSWER]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["thinking"], result["method"]) == ("abab", "Hinted(hint='ab', repeats=2, width=1.5, greedy=False)")


def test_a_reward_model_is_loaded_once_for_a_sweep(monkeypatch):
    loaded = []
    monkeypatch.setattr(methods, "_load_reward_model", lambda args, name: loaded.append(name) or len)
    line = "eval t --method rebase --reward prm --width 2,4,8"
    assert len(methods.build_methods(build_parser().parse_args(line.split()))) == 3
    assert loaded == ["prm"]


def test_a_missing_extra_names_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert main(["sft", "--out", "unused"]) == 2
    assert 'pip install ".[train]"' in capsys.readouterr().err


def test_remote_code_is_not_trusted_unasked(saved, tmp_path, capsys):
    directory = shutil.copytree(saved, tmp_path / "remote")
    config = json.loads((directory / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["run", "q", "--model", str(directory)]) == 2
    assert "trust_remote_code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_eval_resumes_in_a_directory_of_its_own_and_report_writes_every_form(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text("question,answer,level\na,1,easy\nb,2,hard\n")
    for _ in range(2):
        assert main(["eval", "t.csv", "--model", saved, "--max-thinking-tokens", "0,4,32", *SHORT_ANSWER]) == 0
    [directory] = (tmp_path / "runs").iterdir()
    assert len((directory / "records-0.jsonl").read_text().splitlines()) == 6
    assert (
        main(["report", str(directory), "--by", "level", "--csv", "r.csv", "--plot", "r.png", "--html", "r.html"]) == 0
    )
    assert "hard" in capsys.readouterr().out
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 7
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "r.html").read_text().count('"final_answer":') == 6


def test_a_report_needs_no_torch():
    code = "import sys; from hf_tts.cli import main; main(['report', 'tests/stored/v1']); print('torch' in sys.modules)"
    output = tiny.python("-c", code)
    assert "accuracy" in output
    assert output.split()[-1] == "False"
