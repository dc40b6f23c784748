import json

QUESTION = "At what temperature does liquid Nitrogen boil?"
PROMPT = "The history of the town begins"


def events(response):
    """The JSON of each server-sent event."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
