"""A plain HTTP client for a shard's port."""

import http.client
import json
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.text)


class Site:
    """`tls` is an ssl.SSLContext."""

    def __init__(self, address, token=None, tls=None):
        self.address = address
        self._headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        self._tls = tls

    def request(self, method, path, body=None, headers=None):
        if self._tls is None:
            connection = http.client.HTTPConnection(self.address, timeout=20)
        else:
            connection = http.client.HTTPSConnection(self.address, timeout=20, context=self._tls)
        try:
            connection.request(method, path, body, self._headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def json(self, path):
        answer = self.get(path)
        assert answer.status == 200, answer.text
        return answer.json

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, metric, /, **labels):
        """The sum of the series that have these labels, or None if there are none."""
        values = [
            sample.value
            for sample in self.samples()
            if sample.name == metric and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None
