"""Turns a record, in any of the usual column layouts, into the one form that training reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from string import ascii_uppercase as LETTERS
from typing import Any, Literal, NotRequired, TypedDict

from groupmesh.config.data import Columns
from groupmesh.data import answers, conversations, programming, targets
from groupmesh.data.cells import column_name, text_of, unpacked
from groupmesh.data.choices import (
    CHOICE_ANSWER_KEYS,
    LIST_KEYS,
    RIGHT_KEY,
    AnswerKey,
    Choices,
    choice_columns,
    find_choices,
)
from groupmesh.data.doubts import doubt_prompt
from groupmesh.data.findings import Findings
from groupmesh.data.media import MEDIA_KEYS, AddMedia, RowMedia
from groupmesh.data.template import PromptTemplate, value_of
from groupmesh.media.marks import as_text
from groupmesh.protocol.messages import Messages

_PLAIN_KEYS = ("prompt", "messages", "question", "problem")
PROMPT_KEYS = (*_PLAIN_KEYS, "conversations", "conversation", "instruction")
ANSWER_KEYS = ("reward_model.ground_truth", "ground_truth", "answer", "solution")
_CHOICE_KEYS = (*ANSWER_KEYS[:-1], *CHOICE_ANSWER_KEYS, "solution")
_ALPACA_KEYS = (*ANSWER_KEYS, "output", "response")
# Scorers get these under their usual spelling. A run's digest covers that, so the set cannot grow.
_KNOWN_KEYS = {*_PLAIN_KEYS, *ANSWER_KEYS, *MEDIA_KEYS, "id", "data_source", "extra_info"}
_ALWAYS_USED = frozenset({*MEDIA_KEYS, "id", "data_source", "agent_name"})
#: Supervised training reads each row's target, and its held-out rows may answer in a completion.
Purpose = Literal["prompts", "targets", "completions"]


class Row(TypedDict):
    """A line of a run's dataset. The fields are those of the Prompt message."""

    id: str
    messages: Messages
    ground_truth: Any
    data_source: NotRequired[str]
    #: The name that the config gives to its file. No Prompt carries it.
    set: NotRequired[str]
    #: If sources have weights: the number of its source, which never falls, and that weight.
    share: NotRequired[tuple[int, float]]
    agent: NotRequired[str]
    plain: NotRequired[bool]
    columns: NotRequired[dict[str, Any]]
    target: NotRequired[Messages]


def header_names(settings: Columns) -> list[Sequence[str]]:
    """Returns the names that a table's prompt column may have, and then its answer column."""
    prompt: Sequence[str] = PROMPT_KEYS
    if settings.prompt_template:
        template = PromptTemplate(settings.prompt_template)
        prompt = sorted({*template.columns, *map(column_name, template.fields)})
    elif settings.prompt_key:
        prompt = [column_name(settings.prompt_key)]
    answer = [settings.answer_key] if settings.answer_key else ANSWER_KEYS
    return [prompt, [column_name(key) for key in answer]]


@lru_cache(maxsize=64)
def spellings_of(written: tuple[str, ...]) -> dict[str, str]:
    """Maps each comparable name to the column's own. An exact spelling wins."""
    return {column_name(key): key for key in sorted(written, key=lambda k: k == column_name(k))}


@lru_cache(maxsize=64)
def _names_for_scorers(written: tuple[str, ...]) -> list[tuple[str, str]]:
    """The usual columns take their usual spelling, and the others keep their own."""
    usual = {key: name for name, key in spellings_of(written).items() if name in _KNOWN_KEYS}
    return [(key, usual.get(key, key)) for key in written]


def _named(record: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """Returns the columns that hold something, by their comparable names."""
    return {name: record[key] for name, key in spellings.items() if record[key] is not None}


class RowBuilder:
    """Builds the rows of one file. `again` reads its records anew, for what one row cannot tell."""

    def __init__(
        self,
        settings: Columns,
        add: AddMedia,
        findings: Findings,
        again: Callable[[], Iterable[dict[str, Any]]],
        *,
        is_table: bool,
        purpose: Purpose = "prompts",
    ) -> None:
        self._purpose = purpose
        self._settings, self._add, self._findings = settings, add, findings
        self._again, self._is_table = again, is_table
        self._prompt_keys = header_names(settings)[0]
        text = settings.prompt_template
        self._template = PromptTemplate(text) if text else None
        self._placeholders = set(map(answers.placeholder_form, settings.placeholders))
        self._answer_key = AnswerKey(settings.choice_answers, self._all_readings)
        self._optional_fields: set[str] = set()
        self._last_layout: object = None

    def build(self, where: str, record: dict[str, Any], position: int) -> Row:
        """Raises ValueError for a record that makes no row."""
        settings = self._settings
        spellings = spellings_of(tuple(record))
        named = _named(record, spellings)
        prompt_key = "" if self._template else self._prompt_key(named, record)
        answer_key, answer, choices = self._answer(named, prompt_key)
        used, is_supervised = {prompt_key, answer_key}, self._purpose == "targets"
        if answer is None and self._purpose == "completions":
            answer_key, answer = targets.find_completion(named, settings.answer_key)
            answer = answer and targets.as_messages(answer)[-1].get("content")
            used.add(answer_key)
        if self._template:
            prompt = self._filled(self._template, where, named, choices, answer_key)
            used |= self._template.columns
        else:
            prompt = conversations.unpack_prompt(named[prompt_key])
        if answer_key in programming.keys_of_tests(named):
            used.update(programming.SUPPORTING_KEYS)
            prompt = prompt if self._template else programming.with_example(prompt, named)
        media, target = RowMedia(named, self._add), Messages()
        if is_supervised:
            messages = self._messages(targets.with_calls(prompt), prompt_key, named, used)
            messages, target = self._split(messages, named, used, media)
        else:
            messages = self._messages(prompt, prompt_key, named, used)
            messages = conversations.with_text(messages, media)
        if messages and messages[-1]["role"] == "assistant" and not is_supervised:
            answer = self._close(where, messages, answer)
        if not [m for m in messages if m["content"].strip() and not m.get("prefix")]:
            raise ValueError("the prompt is empty")
        if choices:
            answer = self._offer(where, choices, messages, answer, used)
        self._frame(messages, named, used)
        if is_supervised:
            if answer is not None and (not target or (choices and settings.answer_key)):
                if answer_key in programming.keys_of_tests(named):
                    raise ValueError(
                        f"{answer_key!r} holds tests. Name a solution in data.answer_key"
                    )
                target = targets.as_messages(answer)
            target, answer = targets.checked(target), None
        if self._is_table:
            answer = answers.from_cell(answer, where, self._findings)
        truth = answers.ground_truth(answer, where, self._findings)
        if truth is None and settings.answer_key and not is_supervised:
            raise ValueError(f"nothing in {settings.answer_key!r}, which data.answer_key names")

        row = Row(
            id=text_of(named.get("id", position), "id"), messages=messages, ground_truth=truth
        )
        if target:
            row["target"] = target
        if "data_source" in named:
            row["data_source"] = text_of(named["data_source"], "data_source").strip()
        if named.get("agent_name", "") != "":
            row["agent"] = text_of(named["agent_name"], "agent_name").strip()
        if not isinstance(prompt, list):
            row["plain"] = True
        if others := self._other_columns(record, spellings, prompt_key, answer_key):
            row["columns"] = others | media.columns if media.columns else others
        if (layout := (spellings, used)) != self._last_layout:
            self._last_layout = layout
            for name, key in spellings.items():
                self._findings.column(key, used=name in used or name in _ALWAYS_USED)
        doubt_prompt(where, messages, named, used, self._findings)
        return row

    def has_placeholder(self, where: str, row: Row) -> bool:
        truth = row["target"][-1]["content"] if "target" in row else row["ground_truth"]
        return answers.is_placeholder(truth, self._placeholders, where, self._findings)

    def _prompt_key(self, named: dict[str, Any], record: dict[str, Any]) -> str:
        for key in self._prompt_keys:
            if key in named:
                return key
        if {"text", "test_list"} <= named.keys() and not self._settings.prompt_key:  # MBPP.
            return "text"
        raise ValueError(
            f"no prompt in {' or '.join(map(repr, self._prompt_keys))}; the row has "
            f"{', '.join(map(repr, record)) or 'nothing'}. data.prompt_key names another column, "
            "and data.prompt_template joins several"
        )

    def _answer(self, named: dict[str, Any], prompt_key: str) -> tuple[str, Any, Choices | None]:
        """Returns the answer's column, its value, and the choices if the row has any."""
        settings = self._settings
        given = (settings.answer_key,) if settings.answer_key else None
        if (columns := choice_columns(tuple(named))) and prompt_key not in columns:
            key, answer = answers.find_answer(named, given or _CHOICE_KEYS)
            if (key not in columns or key == RIGHT_KEY) and (
                choices := find_choices(named, columns, answer)
            ):
                return key, answer, choices
        is_alpaca = prompt_key == "instruction" and not settings.prompt_key
        usual = _ALPACA_KEYS if is_alpaca else ANSWER_KEYS
        keys = given or (*usual, *programming.keys_of_tests(named))
        return *answers.find_answer(named, keys), None

    def _filled(
        self,
        template: PromptTemplate,
        where: str,
        named: dict[str, Any],
        choices: Choices | None,
        answer_key: str,
    ) -> str:
        if not self._settings.answer_key and answer_key in map(column_name, template.fields):
            raise ValueError(
                f"data.prompt_template puts the answer, {answer_key!r}, in the prompt. Write "
                "{{ and }} for braces that are text. If it is meant, name it in data.answer_key"
            )
        return template.fill(named, choices, partial(self._missing, where, named))

    def _missing(self, where: str, named: dict[str, Any], field: str) -> str:
        """A field may be empty in some rows. One that no row fills is a mistake."""
        if field not in self._optional_fields:
            if all(value_of(other, field) is None for other in self._all_named()):
                raise ValueError(
                    f"data.prompt_template names {field!r}, which no row has. This one has "
                    f"{', '.join(map(repr, named))}. Write {{{{ and }}}} for braces that are text"
                )
            self._optional_fields.add(field)
        self._findings.warn(where, "nothing is in %s, so the prompt goes without it", field)
        return ""

    def _messages(self, prompt: Any, key: str, named: dict[str, Any], used: set[str]) -> Messages:
        if isinstance(prompt, list):
            return conversations.read_messages(prompt)
        text, earlier = text_of(prompt, "the prompt"), []
        if key == "instruction":  # Alpaca's layout, and Dolly's.
            for extra in ("input", "context"):
                if extra in named and extra not in used:
                    used.add(extra)
                    value = named[extra]
                    more = text_of(value, f"`{extra}`") if value == value else ""
                    if more.strip().lower() not in ("", "<noinput>", "<no input>"):
                        text = f"{text}\n\n{more}" if text.strip() else more
            if named.get("history"):
                used.add("history")
                earlier = conversations.earlier_turns(named["history"])
        return [*earlier, {"role": "user", "content": text}]

    def _split(
        self, messages: Messages, named: dict[str, Any], used: set[str], media: RowMedia
    ) -> tuple[Messages, Messages]:
        """Returns the prompt and the target. That is empty if only the row's answer is left."""
        targets.tools_of(named)
        used.add("tools")
        key, completion = targets.find_completion(named, self._settings.answer_key)
        has_answer = completion is not None or self._answer(named, "")[1] is not None
        is_whole = bool(messages) and (last := messages[-1])["role"] == "assistant"
        if is_whole and has_answer and isinstance(last.get("content"), str):
            is_whole = not conversations.is_prefill(last, self._settings.prefill)
            last |= {} if is_whole else {"prefix": True}
        added = [] if is_whole or completion is None else targets.as_messages(completion)
        whole = conversations.with_text([*messages, *added], media)
        if added:
            used.add(key)
        elif is_whole or not has_answer:
            return targets.split_at_first_reply(whole)
        return whole[: len(messages)], whole[len(messages) :]

    def _close(self, where: str, messages: Messages, answer: Any) -> Any:
        """Marks the closing assistant message as a prefill or removes it. Returns the answer."""
        if conversations.is_prefill(messages[-1], self._settings.prefill):
            if self._settings.prefill is not True:
                self._findings.note(
                    where, "the model continues the assistant's %s", messages[-1]["content"]
                )
            messages[-1]["prefix"] = True
            return answer
        solution = conversations.take_solution(messages)
        if solution.strip() and self._settings.prefill is not False:
            is_plain = answer is None or str(answer).strip() in solution
            (self._findings.note if is_plain else self._findings.warn)(
                where,
                "the assistant's closing turn is taken for a solution, and left out of the prompt. "
                "data.prefill: true would have the model continue it",
            )
        return solution if answer is None and not self._settings.answer_key else answer

    def _offer(
        self, where: str, choices: Choices, messages: Messages, answer: Any, used: set[str]
    ) -> Any:
        """Lists the choices in the prompt, unless it has them, and returns the answer's letter."""
        question = next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])
        labels = choices.labels_in(question["content"])
        if self._template and not labels and used.isdisjoint({*choices.columns, *LIST_KEYS}):
            return answer
        used.update(choices.columns, ["choices"])
        found = self._answer_key.position(choices, answer, where, self._findings)
        if found and found[0] == "text" and (labels or choices.are_named_in(question["content"])):
            return answer  # The prompt's author chose to ask for the words.
        if not labels and not self._template:
            question["content"] = f"{question['content'].rstrip()}\n\n{choices.listing()}"
        if found:
            label = (labels or LETTERS)[found[1]]
            return answer if labels and str(answer).upper() == label else label
        if answer is not None:
            self._findings.warn(
                where, "the answer %s is not one of the row's choices, and stays as it is", answer
            )
        return answer

    def _frame(self, messages: Messages, named: dict[str, Any], used: set[str]) -> None:
        """Adds the system message and the prefill, where the row's messages have none."""
        system, prefill = self._settings.system_prompt, self._settings.prefill
        if messages[0]["role"] != "system":
            for key in conversations.SYSTEM_KEYS:
                if (
                    key in named
                    and isinstance(text := named[key], str)
                    and text.strip()
                    and key not in used
                ):
                    system = as_text(text)
                    used.add(key)
                    break
            if system:
                messages.insert(0, {"role": "system", "content": system})
        if isinstance(prefill, str) and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": prefill, "prefix": True})

    def _other_columns(
        self, record: dict[str, Any], spellings: dict[str, str], prompt_key: str, answer_key: str
    ) -> dict[str, Any]:
        """Returns the columns that scorers get."""
        others, prompt = {}, spellings.get(prompt_key)
        for key, name in _names_for_scorers(tuple(record)):
            if (value := record[key]) is not None and key != prompt:
                may_be_float32 = not isinstance(value, str) and key == spellings.get(answer_key)
                others[name] = answers.as_written(value) if may_be_float32 else value
        for key in ("reward_model", "extra_info") if self._is_table else ():
            if isinstance(found := unpacked(others.get(key)), dict):
                others[key] = found
        return others

    def _all_named(self) -> Iterator[dict[str, Any]]:
        for record in self._again():
            yield _named(record, spellings_of(tuple(record)))

    def _all_readings(self) -> Iterator[dict[str, int]]:
        for named in self._all_named():
            try:
                _, answer, choices = self._answer(named, "")
                yield choices.readings(answer) if choices else {}
            except ValueError:  # It is reported, with its place, when its turn comes.
                continue
