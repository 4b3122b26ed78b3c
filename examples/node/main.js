// Writes steps to a replay server, and prints the batches that it samples back, as lines of JSON.
//
//   npm install
//   MILLPOND_TOKEN=... node main.js HOST:PORT
//
// The server needs a path table "paths", and a window table "windows" with a window of 2.
import { Client } from "./client.js";

// Three steps of two lanes, time-major. Both episodes end at the third step.
const chunk = {
  obs: { dtype: "float32", shape: [3, 2], values: [10, 20, 11, 21, 12, 22] },
  reward: { dtype: "float32", shape: [3, 2], values: [1, 8, 2, 0, 4, 4] },
  terminated: { dtype: "bool", shape: [3, 2], values: [0, 0, 0, 0, 1, 1] },
  truncated: { dtype: "bool", shape: [3, 2], values: [0, 0, 0, 0, 0, 0] },
};

function print(table, batch, info) {
  const list = (array) => Array.from(array.values, Number);
  console.log(JSON.stringify({ table, obs: list(batch.fields.obs), [info]: list(batch.info[info]) }));
}

const client = new Client(process.argv[2], process.env.MILLPOND_TOKEN);
await client.write(["paths", "windows"], [chunk]);

// A path table serves each step once. The first sampler is sent more than it uses, and gives the
// rest back as it leaves, so the second goes on from there.
for (const size of [2, 4]) {
  const paths = client.sampler("paths", size);
  print("paths", await paths.next(), "returns");
  await paths.close();
}

// A window table draws with replacement. Give the windows that start at obs 11 all the priority.
const windows = client.sampler("windows", 256);
const { fields, info } = await windows.next();
const priorities = Array.from(info.key.values, (_, row) => (fields.obs.values[2 * row] === 11 ? 5 : 0));
windows.updatePriorities(info.key.values, priorities);
await windows.close();

const prioritized = client.sampler("windows", 3);
print("windows", await prioritized.next(), "priority");
await prioritized.close();
client.close();
