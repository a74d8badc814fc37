"""A real `shardwise serve` on loopback, and clients of it."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.request
from dataclasses import dataclass
from functools import cached_property

import anthropic
import openai
import schemathesis
from hypothesis import HealthCheck, given, settings
from prometheus_client.parser import text_string_to_metric_families

from support.forking.client import SHARDWISE

KEY = "the key"
CHAT = [{"role": "user", "content": "Hi"}]


@dataclass
class Server:
    process: subprocess.Popen
    url: str

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=60)

    @cached_property
    def responses(self):
        """It checks each reply and event against the client's types, as `anthropic` does."""
        return self.client.with_options(_extra_kwargs={"_strict_response_validation": True}).responses

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(
            base_url=self.url, api_key=KEY, max_retries=0, timeout=60, _strict_response_validation=True
        )

    def complete(self, prompt, extra_body=None, model="m", **options):
        return self.client.completions.create(model=model, prompt=prompt, extra_body=extra_body, **options)

    def chat(self, messages=CHAT, **options):
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def fetch(self, path, body=None, key=KEY, **headers):
        """The status and the text."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"} | headers
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for each in family.samples
        )
        named = (each for each in samples if each.name == f"shardwise_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    def rank_pids(self, model="m"):
        return [rank["pid"] for rank in json.loads(self.fetch(f"/status?model={model}")[1])["ranks"]]


def serving(folder, *flags, **settings):
    own = ["--served-model-name", "m", *([] if "--tp" in flags else ["--tp", "2"])]
    return serving_with(folder, *own, *flags, **settings)


@contextlib.contextmanager
def serving_with(*arguments, command=SHARDWISE, key=KEY, **streams):
    line = [*command, "serve", "--port", "0", *(["--api-key", key] if key else []), *arguments]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **streams) as process:
        try:
            server = Server(process, process.stdout.readline().split()[-1])
            with server.client:
                yield server
        finally:
            process.kill()


def _without_large_limits(schema):
    """Or the fuzzer would exceed them, with bodies so large that the server hangs up while they are sent."""
    return {key: value for key, value in schema.items() if key not in ("maxItems", "maxLength") or value < 1000}


def statuses_of_fuzzed_requests(server, path, sound, **fixed):
    headers, statuses = {"Authorization": f"Bearer {KEY}"}, set()
    schema = json.loads(server.fetch("/openapi.json")[1], object_hook=_without_large_limits)
    operation = schemathesis.openapi.from_dict(schema)[path]["POST"]

    @settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))
    def send(case):
        statuses.add(case.call(base_url=server.url, headers=headers).status_code)
        # One wrong field would hide the others, so each is also sent alone in a sound request.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            statuses.add(server.fetch(path, sound | {name: value} | fixed)[0])

    send()
    return statuses
