// Puts and takes a group, knowing only the published schema and the routes.
const assert = require("node:assert");
const Ajv = require("ajv/dist/2020");

async function call(path, body) {
  const options = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`${process.argv[2]}/v1/${path}`, options);
  assert.equal(response.status, 200);
  return response.json();
}

const member = (token) => ({
  transitions: [
    { ob: { chunks: [{ tokens: [1, 2] }] }, ac: { tokens: [token], maybe_logprobs: [-0.1] }, reward: 0, episode_done: true },
  ],
  final_ob: { chunks: [] },
});

(async () => {
  const valid = new Ajv({ strict: true }).compile(await call("schemas/trajectory-group"));
  const group = { trajectories_G: [member(3), member(4)], final_rewards_G: [1, 0], metrics_G: [{}, {}] };
  assert(valid(group));
  await call("queues/node/groups", [group]);
  const lease = await call("queues/node/leases", { compact: false });
  assert(valid(lease.groups[0]));
  const { ob, ac } = lease.groups[0].trajectories_G[1].transitions[0];
  assert.deepEqual([ob.chunks[0].tokens, ac.tokens, ac.maybe_logprobs], [[1, 2], [4], [-0.1]]);
  await call(`queues/node/leases/${lease.lease_id}/ack`, {});
  console.log("acked", (await call("queues/node")).acked);
})();
