// Submits a run, scores its groups and watches it, with nothing but the .proto files.
//
//   npm install && npm run build
//   MEMBER_TOKEN=… WORKER_TOKEN=… npm start -- ADDRESS TEAM MODEL
//
// Run no other reward worker for the team, or the two will share the groups.
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import type { ClaimGroupsResponse__Output as Claimed } from "./generated/groupmesh/v1/ClaimGroupsResponse.js";
import type { WatchRunResponse__Output as Update } from "./generated/groupmesh/v1/WatchRunResponse.js";
import type { ProtoGrpcType as Runs } from "./generated/runs.js";
import type { ProtoGrpcType as Work } from "./generated/work.js";

const [address, team, model] = process.argv.slice(2);
const parent = `teams/${team}`;
const definitions = loadSync(["groupmesh/v1/runs.proto", "groupmesh/v1/work.proto"], {
  includeDirs: [fileURLToPath(new URL("../../../proto", import.meta.url))],
  longs: Number,
  enums: String,
  defaults: true,
  oneofs: true,
});
const api = (grpc.loadPackageDefinition(definitions) as unknown as Runs & Work).groupmesh.v1;
const runs = new api.RunService(address, grpc.credentials.createInsecure());
const work = new api.WorkService(address, grpc.credentials.createInsecure());

function bearer(variable: string): grpc.Metadata {
  const metadata = new grpc.Metadata();
  metadata.set("authorization", `Bearer ${process.env[variable]}`);
  return metadata;
}
const [member, worker] = [bearer("MEMBER_TOKEN"), bearer("WORKER_TOKEN")];

function reply<T>(call: (done: grpc.requestCallback<T>) => void): Promise<T> {
  return new Promise((resolve, reject) => call((error, value) => (error ? reject(error) : resolve(value!))));
}

async function submit(): Promise<string> {
  const rows = ["tides", "bees", "trains", "clouds"].map((topic) => `{"prompt": "On ${topic}?"}\n`);
  const content = Buffer.from(rows.join(""));
  const { path } = await reply<{ path: string }>((done) =>
    runs.uploadFile(member, done).end({ parent, folder: "topics", name: "train.jsonl", size: content.length, content }),
  );
  const config = {
    model,
    data: { train: path },
    reward: "agent", // It needs no answers. The scores come from this program.
    rollout: { response_length: 12 },
    trainer: { steps: 3 },
  };
  const request = { parent, requestId: randomUUID(), configJson: JSON.stringify(config) };
  const created = await reply<{ run: { name: string } | null }>((done) => runs.createRun(request, member, done));
  return created.run!.name;
}

// A scorer that takes longer than its lease must also call RenewLease.
async function score(): Promise<never> {
  for (;;) {
    const request = { parent, stage: "STAGE_SCORE" as const, limit: 16, leaseSeconds: 30, waitSeconds: 5 };
    for await (const { claims } of work.claimGroups(request, worker) as AsyncIterable<Claimed>) {
      for (const { lease, group } of claims) {
        const trajectories = group!.trajectories.map((episode) => ({
          ...episode,
          reward: { value: episode.response.replace(/[^a-z]/g, "").length / 12 },
        }));
        await reply((done) => work.submitGroup({ lease, group: { ...group, trajectories } }, worker, done));
      }
    }
  }
}

async function watch(name: string): Promise<boolean> {
  for await (const { run } of runs.watchRun({ name }, member) as AsyncIterable<Update>) {
    console.log(run!.state, `step ${run!.step}`, run!.metrics.reward_mean ?? run!.error);
    if (run!.state === "RUN_STATE_SUCCEEDED") return true;
  }
  return false;
}

process.exit((await Promise.race([watch(await submit()), score()])) ? 0 : 1);
