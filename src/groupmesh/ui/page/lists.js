// The tabs that list episodes: a search, one prompt through training, and what a step won and lost.

import { go, link, settle, view } from "./address.js";
import { Chart } from "./charts.js";
import { $, el, number, options, prose, put, quiet, table } from "./dom.js";
import { stepOf } from "./episodes.js";
import { once } from "./server.js";

const FILTERS = ["text", "held_out", "min", "max", "ended", "source"];
const place = ({ step, evaluation, key, index }) =>
  ({ tab: "episodes", ...(evaluation ? { evaluation } : { step }), group: key, episode: index });

export async function drawSearch([run]) {
  const filters = Object.fromEntries(FILTERS.map((key) => [key, view()[key] ?? ""]));
  put("sources", el("option", { value: "" }, "any"), run.sources.map((name) => el("option", { value: name }, name)));
  const draw = ({ episodes, next }) => put("found",
    !episodes.length ? quiet(next ? "None so far." : "No kept episode matches.") : table(
      ["Episode", "Reward", "Ended by", "Prompt", "Response"],
      episodes.map((hit) => [link(place(hit), `step ${hit.step}`), number(hit.reward), hit.stop_reason, hit.prompt, hit.response])),
    next && el("p", {}, link({ start: next.join(",") }, "Earlier episodes")));
  await once("found", "search", { run: run.name, ...filters, start: view().start }, [run.lineage, searches], draw, () => {
    for (const key of FILTERS) $("filter").elements[key].value = filters[key];
  });
}

let searches = 0;
$("filter").onsubmit = (event) => {
  event.preventDefault();
  searches++;
  go({ tab: "search", ...Object.fromEntries(new FormData(event.target)) });
};

let chart = null;
export async function drawPrompt([run]) {
  const { prompt, held_out } = view();
  await once("visits", "prompt", { run: run.name, prompt, held_out }, run.lineage, ({ visits, has_earlier }) => {
    const scored = visits.filter(({ reward }) => reward !== null);
    chart?.remove();
    chart = new Chart("Mean reward of this prompt", { open: (_, n) => go(place(scored[n])), zoom: () => {} });
    put("visits",
      el("div", { class: "card" }, prose(visits.findLast((visit) => visit.prompt)?.prompt ?? ""),
        quiet(`Prompt ${prompt}. Times ${held_out ? "evaluated" : "trained"}: ${has_earlier ? "over " : ""}${visits.length}`)),
      scored.length > 1 && chart.node,
      table(["Episodes", "Outcome", "Mean reward", "Best response"], visits.map((visit) =>
        [link(place(visit), `step ${visit.step}`), visit.status.replace("_", " "), number(visit.reward), visit.response ?? quiet("not kept")])));
    const curve = { steps: scored.map(({ step }) => step), values: scored.map(({ reward }) => reward) };
    if (scored.length > 1) chart.draw([{ name: run.name, colour: run.colour, curve }], run.marks.map(({ step }) => step));
  });
}

// An evaluation is named by its id and its run, so that two runs can be compared.
const parts = (name) => ({ evaluation: name.slice(0, name.indexOf(":")), run: name.slice(name.indexOf(":") + 1) });

export async function drawWon(runs) {
  const choices = runs.flatMap(({ name, evaluations }) =>
    evaluations.map((id) => [`${id}:${name}`, `${runs.length > 1 ? `${name}, ` : ""}step ${stepOf(id)}`]));
  if (choices.length > 1 && !(view().before && view().after)) {
    const own = runs[0].evaluations.length;
    settle({ before: choices[own && own < choices.length ? own - 1 : 0][0], after: choices.at(-1)[0] });
  }
  for (const side of ["before", "after"]) options(side, choices, view()[side] ?? "");
  if (!view().before || !view().after) return put("changed", quiet("This needs two evaluations. Set eval.every, or tick another run."));
  const [before, after] = [parts(view().before), parts(view().after)];
  const query = { before: before.evaluation, before_run: before.run, after: after.evaluation, after_run: after.run };
  const answer = (side, key, { response, error }) => link({ tab: "episodes", ...side, group: key }, error || response || "(empty)");
  await once("changed", "changes", query, runs.map((run) => run.lineage), ({ summary, is_same_curve, prompts, left_out }) => put("changed",
    el("p", {}, `${summary}.`),
    !is_same_curve && el("p", { class: "bad" }, "They were evaluated with other rows or settings, which may explain a change."),
    prompts.length > 0 && table(["Outcome", "Prompt", "Before", "After"], prompts.map((line) => [
      el("b", { class: line.outcome === "won" ? "good" : "bad" }, line.outcome), line.prompt,
      answer(before, line.key, line.before), answer(after, line.key, line.after)])),
    left_out > 0 && quiet(`${left_out} more are left out. "groupmesh compare" prints them all.`)));
}

for (const side of ["before", "after"]) $(side).onchange = ({ target }) => go({ [side]: target.value });
