import OpenAI from "openai";

const add = { name: "add", parameters: { type: "object" }, parse: JSON.parse, function: ({ a, b }) => a + b };
const runner = new OpenAI().chat.completions.runTools({
  model: "m",
  messages: [{ role: "user", content: "Add them" }],
  tools: [{ type: "function", function: add }],
  stream: process.argv[2] === "stream",
});
console.log(await runner.finalContent());
