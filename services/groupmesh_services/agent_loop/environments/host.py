"""The process from which a user's class or a TextArena game is forked for each episode."""

import inspect
import json
import math
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from groupmesh.errors import UserError, suggest
from groupmesh.plugins.loading import import_target, locate
from groupmesh_services.agent_loop.environments import forking


class Played:
    """Gives what an environment returns one form, whichever of Gym's conventions it follows."""

    def __init__(self, make: Callable[[], Any], file: str) -> None:
        self._make, self._file = make, file

    async def reset(self, row: dict[str, Any]) -> str:
        random.seed(row["seed"])
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(random.getrandbits(32))
        self._instance = await self._call(self._make)
        parameters = inspect.signature(self._instance.reset).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        given = {key: value for key, value in row.items() if takes_any or key in parameters}
        first = await self._call(self._instance.reset, **given)
        return _text("reset", first[0] if isinstance(first, tuple) and len(first) == 2 else first)

    async def step(self, action: str) -> tuple[str, float, bool]:
        result = await self._call(self._instance.step, action)
        if not isinstance(result, tuple) or len(result) not in (3, 4, 5):
            raise UserError(f"step returned {result!r:.80}, and not (observation, reward, done)")
        observation, reward, done = result[:3]
        is_number = hasattr(reward, "__float__") and math.isfinite(reward)
        if not is_number or not (isinstance(done, bool) or hasattr(done, "dtype")):
            raise UserError(f"step returned {reward!r:.40} and {done!r:.40} as its reward and done")
        is_over = bool(done or (len(result) == 5 and result[3]))
        return "" if is_over else _text("step", observation), float(reward), is_over

    async def close(self) -> None:
        if close := getattr(getattr(self, "_instance", None), "close", None):
            await self._call(close)

    async def _call(self, function: Any, /, *arguments: Any, **named: Any) -> Any:
        try:
            result = function(*arguments, **named)
            return await result if inspect.isawaitable(result) else result
        except Exception as error:
            raise UserError(locate(error, self._file)) from error


class TextArena:
    """Shows the game's new messages each turn. Its own wrappers repeat all earlier ones."""

    def __init__(self, game: str, settings: dict[str, Any]) -> None:
        self._game, self._settings = game, settings

    def reset(self, seed: int, game: str | None = None, settings: Any = None) -> str:
        import textarena
        from textarena.envs.registration import ENV_REGISTRY

        if (name := game or self._game) not in ENV_REGISTRY:
            raise UserError(f"TextArena has no game {name!r}. {suggest(name, ENV_REGISTRY)}")
        self._wrapped = self._bare = textarena.make(name, **self._settings | (settings or {}))
        while isinstance(self._bare, textarena.Wrapper):
            self._bare = self._bare.env
        try:
            self._wrapped.reset(num_players=1, seed=seed)
        except AssertionError as error:
            raise UserError(f"{name} must be a game for one player: {error}") from None
        return self._news()

    def step(self, action: str) -> tuple[str, float, bool]:
        if self._wrapped.step(action)[0]:
            return "", self._wrapped.close()[0][0], True
        return self._news(), 0.0, False

    def _news(self) -> str:
        player, news = self._bare.get_observation()
        return "\n".join(text for sender, text, _ in news if sender != player)


def _text(method: str, observation: Any) -> str:
    if not isinstance(observation, str):
        raise UserError(f"{method} returned {observation!r:.80} as its observation, and not text")
    return observation.encode(errors="replace").decode()


def _prepare(name: str, options: dict[str, Any]) -> Callable[[], Played]:
    if name == "textarena":
        try:
            TextArena(**options).reset(0)  # This imports the game, and finds a wrong one.
        except ModuleNotFoundError as error:
            raise UserError(f"{error}. It needs `pip install textarena`") from None
        return partial(Played, partial(TextArena, **options), "")
    cls = import_target(name, None, "class")
    for method in ("reset", "step"):
        if not callable(getattr(cls, method, None)):
            raise UserError(f"{name} has no method {method}")
    inspect.signature(cls).bind(**options)
    return partial(Played, partial(cls, **options), name.rpartition(":")[0])


if __name__ == "__main__":
    forking.serve(sys.argv[1], partial(_prepare, **json.load(sys.stdin)))
