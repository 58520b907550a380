"""The manual's page on these routes, and the OpenAPI document, against real engines."""

from tests.manual.running import OPENAI_PAGE, run_examples
from tests.openapi.schemas import mistakes


def test_the_pages_examples_run(fleet, tmp_path, monkeypatch):
    names = run_examples(OPENAI_PAGE, fleet, tmp_path, monkeypatch)
    assert names["reply"].usage.completion_tokens
    assert names["batch"].mask.any()


def test_every_plain_get_answers_as_the_openapi_document_says(http):
    for path, methods in http.get("/openapi.json").json()["paths"].items():
        if "{" not in path and (success := methods.get("get", {}).get("responses", {}).get("200")):
            reply = http.get(path)
            assert reply.status_code == 200, (path, reply.text)
            if "application/json" in success.get("content", {}):
                assert mistakes(reply.json(), path, "get", "responses", "200") == [], path
