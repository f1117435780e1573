"""`Endpoint`, against a mock server."""

import json
import threading

import pytest

from hf_tts.cli import main
from hf_tts.http_client import HttpSettings
from hf_tts.training import Endpoint, Reply, curate
from tests.mock_server import Response, serve

POOL = [{"question": f"q{index}", "solution": "2"} for index in range(6)]


def make_endpoint(server, **options):
    return Endpoint("model", server.url, http=HttpSettings(max_retries=2, max_backoff=0), **options)


def make_completion(content="4", finish_reason="stop", **fields):
    return {"choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]}


def make_chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def get_prompt(body):
    return body["messages"][0]["content"]


TRACE = make_completion(reasoning_content="t")
STREAM = [make_chunk(reasoning="a "), make_chunk(reasoning="b"), make_chunk(content="4"), make_chunk("stop"), "[DONE]"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (STREAM, Reply("a b", "4")),
        (make_completion("<think>\nt\n</think>\n\n4"), Reply("t", "4")),
        (make_completion([{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "4"}]), Reply("t", "4")),
        (make_completion("4", "length", reasoning="t"), Reply("t", "4", whole=False)),
        (make_completion(None, reasoning="t"), Reply("t", "", whole=False)),
        (make_completion("<think>t\n\n\\boxed{4}"), Reply("t\n\n\\boxed{4}", "", whole=False)),
    ],
)
def test_response_layouts(response, expected):
    with serve(lambda body: response) as server:
        assert make_endpoint(server)(["q"]) == [expected]
    assert server.requests[0].body["stream"]


@pytest.mark.parametrize("failure", [Response("", 429), Response("", 502), STREAM[:2], {"choices": []}], ids=str)
def test_a_transient_failure_is_retried(failure):
    responses = iter([failure, STREAM])
    with serve(lambda body: next(responses)) as server:
        assert make_endpoint(server)(["q"]) == [Reply("a b", "4")]


def test_parameters_that_a_server_rejects_are_replaced():
    def respond(body):
        if "max_tokens" in body:
            return Response({"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}, 400)
        return Response({"error": "You must be verified to stream this model."}, 400) if "stream" in body else TRACE

    with serve(respond) as server:
        endpoint = make_endpoint(server, concurrency=1, options={"max_tokens": 9, "extra_body": {"top_k": 5}})
        assert endpoint(["a", "b"]) == [Reply("t", "4")] * 2
    assert len(server.requests) == 4
    assert server.requests[-1].body.items() >= {"max_completion_tokens": 9, "top_k": 5}.items()


@pytest.mark.parametrize("failure", [Response("too long", 400), Response("", 500), {"choices": [1]}], ids=str)
def test_one_row_fails_alone_and_is_retried_on_resume(tmp_path, failure):
    failures = {"q3": failure}
    with serve(lambda body: failures.get(get_prompt(body), TRACE)) as server:
        curation = curate(POOL, benchmarks=[], teacher=make_endpoint(server), out=tmp_path)
        assert [(row["row"], row["stage"]) for row in curation.dropped] == [(4, "failed")]
        failures.clear()
        server.requests.clear()
        teacher = make_endpoint(server, api_key="rotated", concurrency=2)
        assert len(curate(POOL, benchmarks=[], teacher=teacher, out=tmp_path).rows) == 6
    assert [get_prompt(request.body) for request in server.requests] == ["q3"]


def test_a_server_wide_error_stops_the_run_and_keeps_the_replies_in_flight(tmp_path):
    rejected = threading.Event()

    def respond(body):
        if get_prompt(body) == "q0":
            rejected.wait()
            return TRACE
        rejected.set()
        return Response("expired", 401)

    with serve(respond) as server, pytest.raises(OSError, match="HTTP 401: expired"):
        curate(POOL, benchmarks=[], teacher=make_endpoint(server, concurrency=2), out=tmp_path)
    assert len(server.requests) < len(POOL)
    assert len((tmp_path / "replies.jsonl").read_text().splitlines()) == 1


def test_an_error_on_every_row_raises():
    with serve(lambda body: Response("bad option", 400)) as server, pytest.raises(ValueError, match="all 6 rows"):
        curate(POOL, benchmarks=[], teacher=make_endpoint(server))


def test_a_trace_whose_delimiters_were_stripped_is_dropped():
    with serve(lambda body: make_completion("Let me see.\n\nSo\n\nThe sum is \\boxed{4}.")) as server:
        curation = curate(POOL[:1], benchmarks=[], teacher=make_endpoint(server))
    assert "no thinking delimiters" in curation.dropped[0]["reason"]


def test_another_server_with_the_same_model_name_is_another_teacher(tmp_path):
    with serve(lambda body: TRACE) as first, serve(lambda body: STREAM) as second:
        curations = [curate(POOL, benchmarks=[], teacher=make_endpoint(s), out=tmp_path) for s in (first, second)]
    assert [curation.rows[0]["thinking"] for curation in curations] == ["t", "a b"]


def test_the_command_sends_each_key_only_to_its_endpoint(tmp_path, monkeypatch, capsys):
    def respond(body):
        return {
            "teacher": TRACE,
            "weak": make_completion("<think>\neasy\n</think>\n\n2"),
            "judge": make_completion("Yes" if "q0" in get_prompt(body) else "No."),
            "labeller": make_completion("Not 99 but 51"),
        }[body["model"]]

    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "TEACHER_KEY"):
        monkeypatch.setenv(name, f"secret-{name}")
    (tmp_path / "pool.json").write_text(json.dumps(POOL[:2]))
    with serve(respond) as server:
        command = f"curate {tmp_path}/pool.json --out {tmp_path}/out --benchmarks --weak-model weak@{server.url}"
        command += f" --judge judge@{server.url} --labeller labeller@{server.url}"
        assert main([*command.split(), "--teacher", f"teacher@{server.url}#TEACHER_KEY"]) == 0
    assert "difficulty" in capsys.readouterr().out
    expected = {"row": 2, "thinking": "t", "attempt": "4", "domain": "Geometry"} | POOL[1]
    assert json.loads((tmp_path / "out/data.jsonl").read_text()) == expected
    secrets = {
        (request.body["model"], value)
        for request in server.requests
        for value in request.headers.values()
        if "secret" in value
    }
    assert secrets == {("teacher", "Bearer secret-TEACHER_KEY")}
