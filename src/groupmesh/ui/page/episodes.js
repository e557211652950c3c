// The tab of one prompt's episodes, side by side.

import { go, link, settle, view } from "./address.js";
import { $, el, number, options, prose, put, quiet } from "./dom.js";
import { once } from "./server.js";

export const stepOf = (evaluation) => Number(evaluation.split("-")[0]);

export async function drawEpisodes([run]) {
  if (!view().step && !view().evaluation && run.step) settle({ step: run.step });
  const { step = 1, evaluation, group, source, episode } = view();
  const evaluations = run.evaluations.map((id) => [id, `the evaluation of step ${stepOf(id)}`]);
  options("evaluation", [["", "training"], ...evaluations], evaluation ?? "");
  $("step").parentNode.hidden = Boolean(evaluation);
  put("latest", !evaluation && step < run.step && link({ tab: "episodes", step: run.step }, `Latest: step ${run.step}`));
  const query = { run: run.name, group, ...(evaluation ? { evaluation, source } : { step }) };
  const exists = evaluation ? run.evaluations.includes(evaluation) : step <= run.step;
  await once("task", "group", query, [run.lineage, exists, episode], (found) => drawGroup(found, run, exists, episode), () => {
    $("step").value = step;
    put("episodes");
    if (document.activeElement !== $("group")) put("group");
  });
}

$("evaluation").onchange = ({ target }) => go({ tab: "episodes", evaluation: target.value });
$("step").onchange = ({ target }) => go({ tab: "episodes", step: Math.max(Math.round(Number(target.value)), 0) || null });
$("group").onchange = ({ target }) => go({ group: target.value, episode: null });

function drawGroup(found, run, exists, chosen) {
  const { groups, key, prompt, prompt_id, data_source, earlier = [], ground_truth = null, trace_id, episodes } = found;
  const label = (group) => (group.reward === null ? "" : `${number(group.reward)} · `) + group.prompt;
  options("group", groups.map((group) => [group.key, label(group)]), key ?? "");
  if (!episodes.length) {
    return put("task", quiet(!exists ? "The run has not got there." : groups.length ? "This step has no such prompt." : "These episodes are not kept."));
  }
  const truth = typeof ground_truth === "string" ? ground_truth : JSON.stringify(ground_truth);
  const facts = [data_source, ground_truth !== null && `reference answer: ${truth}`, trace_id && `trace ${trace_id}`];
  const held_out = view().evaluation && 1;
  put("task", el("div", { class: "card" },
    earlier.length > 0 && el("details", {}, el("summary", {}, `Earlier messages: ${earlier.length}`), turns(earlier)),
    pictures(found.media ?? [], found.thumbnails), prose(prompt),
    quiet(link({ tab: "prompt", prompt: prompt_id, held_out }, "Follow this prompt"), facts.filter(Boolean).map((fact) => [" · ", el("bdi", {}, fact)]))));
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  const isTarget = run.is_supervised && !held_out;
  put("episodes",
    episodes[0].sequences?.length > 0 && el("p", { class: "key quiet" },
      el("span", { class: "trained" }, "trained"), " ", el("span", { class: "masked" }, "context"), " ",
      episodes.some((episode) => episode.teacher_kl !== null) && el("span", { class: "disputed" }, "the teacher disagrees")),
    episodes.map((episode) => card(episode, found.thumbnails, { mean, isTarget, isChosen: String(episode.index) === chosen })));
  document.querySelector("article[aria-current]")?.scrollIntoView({ block: "nearest" });
}

function pictures(digests, thumbnails) {
  const one = (digest) => thumbnails[digest]?.map((src) => el("img", { src, alt: `Picture ${digest.slice(0, 8)}` }));
  return digests.length > 0 && el("span", { class: "pictures" }, digests.map((digest) => one(digest) ?? "The picture is not kept."));
}

const turns = (messages) => messages.map(({ role, text }) => [el("p", { class: "role" }, role), prose(text)]);

function sequence([prompt, ...rest], thumbnails) {
  const span = ({ text, trained, tokens, media, teacher_gap: gap }) => [
    el("span", {
      class: gap ? "trained disputed" : trained ? "trained" : "masked",
      title: gap ? `The teacher's logprob is up to ${number(gap)} lower` : `${tokens} tokens`,
    }, text),
    pictures(media, thumbnails),
  ];
  return [el("details", {}, el("summary", {}, `${prompt.tokens} tokens of prompt`), prose(span(prompt))), prose(rest.map(span))];
}

function card(episode, thumbnails, { mean, isTarget, isChosen }) {
  const { reward, error, components = {}, stop_reason, sampled_tokens, teacher_kl = null, sequences = [], messages = [], events = [] } = episode;
  const standing = reward === null || Math.abs(reward - mean) < 1e-9 ? "" : reward > mean ? "good" : "bad";
  const kl = teacher_kl !== null && `KL ${number(teacher_kl)}`;
  const facts = [reward !== null && kl, episode.correct && "correct", `${sampled_tokens} tokens`, episode.turns > 1 && `${episode.turns} turns`,
    stop_reason !== "stop" && `ended by ${stop_reason}`];
  const terms = Object.entries(components);
  return el("article", { class: "card", "aria-current": isChosen && "true" },
    el("p", { class: "row" },
      el("b", { class: `reward ${standing}` }, reward !== null ? number(reward) : isTarget ? "Target" : kl || "no reward"),
      el("span", { class: "quiet" }, facts.filter(Boolean).join(" · "))),
    error && el("p", { class: "bad" }, error),
    terms.length > 1 && el("p", {}, terms.map(([name, value]) => el("span", { class: "chip" }, `${name} ${number(value)}`))),
    sequences.length ? sequences.map((spans) => sequence(spans, thumbnails))
      : messages.length > 1 ? turns(messages) : prose(episode.transcript || episode.response),
    events.map(({ kind, text }) => el("p", { class: `event ${kind}`, dir: "auto" }, text)));
}
