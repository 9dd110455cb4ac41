"""A stand-in for LLaVA's controller."""

import json


class Controller:
    def __init__(self):
        self.workers = {}
        self.beats = []  # the queue length that each heartbeat reported

    def __call__(self, path, body):
        if path == "/register_worker":
            assert body["check_heart_beat"] is True
            self.workers[body["worker_name"]] = body["worker_status"]
            return 200, {}, b"null"
        assert path == "/receive_heart_beat"
        self.beats.append(body["queue_length"])
        return 200, {}, json.dumps({"exist": body["worker_name"] in self.workers}).encode()
