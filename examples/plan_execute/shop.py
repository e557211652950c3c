"""A shop's tools, which fail in four ways, and tasks that meet one of them."""

import random

FAULTS = ("parameter", "substitute", "outage", "hopeless")
ITEMS = {
    "train": "lamp chair table kettle pillow mirror basket ladder bottle candle hammer blanket "
    "clock spoon towel brush drum helmet jacket pencil rope tent vase whistle",
    "eval": "anchor barrel camera donut engine folder goblet hanger kayak lemon marble needle "
    "oven puzzle ribbon trumpet",
}
QUESTIONS = ("What do {n} {item}s cost?", "How much is it for {n} {item}s?", "Price {n} {item}s.")


def task(seed, split="train", fault=None):
    """The answer is what a run that mends the fault finds. Nothing mends a hopeless one."""
    chance = random.Random(seed)
    item, count, each = (
        chance.choice(ITEMS[split].split()),
        chance.randint(2, 60),
        chance.randint(3, 99),
    )
    if split == "train" and chance.random() < 0.6:  # Or the model would learn the names by heart.
        item = "".join(
            chance.choice(letters) for letters in ("bcdfglmnprtv", "aeiou") * 2
        ) + chance.choice("klnrt")
    fault = fault or FAULTS[seed % len(FAULTS)]
    return {
        "prompt": chance.choice(QUESTIONS).format(n=count, item=item),
        "answer": count * each,
        "data_source": fault,
        "stock": {"item": item, "count": count, "each": each, "code": chance.randint(10, 99)},
    }


class Shop:
    def reset(self, stock=None, data_source=None):
        """`groupmesh solve` gives no row, and then meets a wrong parameter."""
        self._stock = stock or {"item": "lamp", "each": 12, "code": 47}
        self._fault, self._asked = data_source or "parameter", []

    def price(self, item: str) -> int:
        """An item's price."""
        return self._look_up("price", "catalog", item)

    def catalog(self, name: str) -> int:
        """An item's price in the catalog."""
        return self._look_up("catalog", "price", name)

    def multiply(self, a: int, b: int) -> int:
        """Multiplies."""
        return a * b

    def _look_up(self, tool, other, item):
        self._asked.append(tool)
        listed, code = self._stock["item"], self._stock["code"]
        if self._fault == "hopeless":
            raise RuntimeError("the record is corrupt")
        if self._fault == "substitute" and tool == self._asked[0]:
            raise RuntimeError(f"this service is closed. Use {other}")
        if self._fault == "outage" and len(self._asked) <= 1 + code % 2:
            raise RuntimeError("503, try again")
        listed += f"-{code}" * (self._fault == "parameter")
        if item not in (listed, f"{listed}s"):
            raise ValueError(f"there is no {item}. It is listed as {listed}")
        return self._stock["each"]


def reward(data_source, solution_str, ground_truth, extra_info):
    """A hopeless task is done right if it is given up."""
    is_completed = extra_info["outcome"] == "completed"
    is_solved = is_completed and extra_info["final_answer"].strip() == str(ground_truth)
    is_right = extra_info["outcome"] == "stopped" if data_source == "hopeless" else is_solved
    return {"score": float(is_right), "solved": float(is_solved)}
