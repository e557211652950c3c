import { el, number } from "./dom.js";

export function pictures(digests, thumbnails) {
  const one = (digest) => thumbnails[digest]?.map((src) => el("img", { src, alt: `Picture ${digest.slice(0, 8)}` }));
  return digests.length > 0 && el("span", { class: "pictures" }, digests.map((digest) => one(digest) ?? "The picture is not kept."));
}

function sequence([prompt, ...rest], thumbnails) {
  const stretch = ({ text, trained, tokens, media }) => [
    el("span", { class: trained ? "trained" : "masked", title: `${tokens} tokens` }, text),
    pictures(media, thumbnails),
  ];
  return [
    el("details", {}, el("summary", {}, `${prompt.tokens} tokens of prompt`), el("pre", {}, stretch(prompt))),
    el("pre", {}, rest.map(stretch)),
  ];
}

export function episodeCards(episodes, thumbnails) {
  const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
  const mean = rewards.reduce((sum, reward) => sum + reward, 0) / rewards.length;
  return episodes.map(({ reward, error, components, stop_reason, sampled_tokens, turns, sequences, events, response }) => {
    const standing = reward === null || Math.abs(reward - mean) < 1e-9 ? "" : reward > mean ? "good" : "bad";
    const facts = [`${sampled_tokens} tokens`, turns > 1 && `${turns} turns`, stop_reason !== "stop" && `ended by ${stop_reason}`];
    const parts = Object.entries(components);
    return el(
      "article",
      { class: "card" },
      el(
        "p",
        { class: "row" },
        el("b", { class: `reward ${standing}` }, reward === null ? "no reward" : number(reward)),
        el("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
      ),
      error && el("p", { class: "bad" }, error),
      parts.length > 1 && el("p", {}, parts.map(([name, value]) => el("span", { class: "chip" }, `${name} ${number(value)}`))),
      sequences.length ? sequences.map((segments) => sequence(segments, thumbnails)) : el("pre", {}, response),
      events.map(({ kind, text }) => el("p", { class: `event ${kind}` }, text)),
    );
  });
}
