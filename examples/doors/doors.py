"""Three rooms in a row, each with three doors. A sign names the two that hide a trap."""

import random
import re

COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "purple", "brown", "gold"]
ROOMS = 3


class Doors:
    def reset(self, seed):
        self._chance, self._passed = random.Random(seed), 0
        return self._room()

    def step(self, action):
        """The first colour in the reply is the choice. Only the third room's door is a win."""
        named = [word for word in re.findall("[a-z]+", action.lower()) if word in COLOURS]
        if named[:1] != [self.safe]:
            return "", 0.0, True
        self._passed += 1
        if self._passed == ROOMS:
            return "", 0.5, True
        return self._room(), 0.25, False

    def _room(self):
        doors = self._chance.sample(COLOURS, 3)
        self.safe, first, second = self._chance.sample(doors, 3)
        return (
            f"Doors: {', '.join(doors)}. Traps: {first}, {second}. Which door is safe? "
            "Answer in one word."
        )


def lesson(seed):
    """Returns a game that is played well, as a row for a warm start."""
    game, messages = Doors(), []
    room, is_over = game.reset(seed), False
    while not is_over:
        messages += [{"role": "user", "content": room}, {"role": "assistant", "content": game.safe}]
        room, _, is_over = game.step(game.safe)
    return {"messages": messages}
