"""A game that OpenEnv's own server serves: python openenv_server.py PORT text|json SESSIONS"""

import os
import sys
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Word(Action):
    message: str


class Move(Action):
    message: str
    times: int


class Seen(Observation):
    text: str


class Echo(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **_):
        return Seen(text=f"Say {seed}")

    def step(self, action, **_):
        if action.message == "raise":
            raise ValueError("no luck")
        if action.message == "die":
            os._exit(1)
        time.sleep(5 * (action.message == "hang"))
        return Seen(text="Again", reward=getattr(action, "times", 1), done=action.message == "end")


port, kind, sessions = sys.argv[1:]
app = create_fastapi_app(Echo, Word if kind == "text" else Move, Seen, int(sessions))
uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical")
