// A small Millpond client, which needs nothing but replay.proto.
import { randomUUID } from "node:crypto";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const PROTO = fileURLToPath(new URL("../../proto/millpond/v1/replay.proto", import.meta.url));
const PIECE_BYTES = 1 << 20;
const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int32: Int32Array,
  int64: BigInt64Array,
  float32: Float32Array,
  float64: Float64Array,
};

const bytesOf = (array) => Buffer.from(array.buffer, array.byteOffset, array.byteLength);

/** Lays {name: {dtype, shape, values}} out as the fields of an envelope and their payload. */
function encode(arrays) {
  const fields = [];
  const parts = [];
  let offset = 0;
  for (const [name, { dtype, shape, values }] of Object.entries(arrays)) {
    const bytes = bytesOf(ARRAYS[dtype].from(values));
    const padded = Buffer.concat([bytes], Math.ceil(bytes.length / 64) * 64);
    fields.push({ path: name.split("."), dtype, shape, offset });
    parts.push(padded);
    offset += padded.length;
  }
  return { fields, payload: Buffer.concat(parts) };
}

/** The reverse of `encode`. The values are typed arrays. */
function decode(fields, payload) {
  const arrays = {};
  for (const { path, dtype, shape, offset } of fields) {
    const size = shape.reduce((a, b) => a * b, ARRAYS[dtype].BYTES_PER_ELEMENT);
    const aligned = new Uint8Array(payload.subarray(offset, offset + size));
    arrays[path.join(".")] = { dtype, shape, values: new ARRAYS[dtype](aligned.buffer) };
  }
  return arrays;
}

/** The messages of a call. Each batch has its pieces joined, as `payload`. */
async function* messagesOf(call) {
  let batch;
  let pieces = [];
  let missing = 0;
  for await (const message of call) {
    if (!message.piece) {
      yield message;
      continue;
    }
    if (message.batch) [batch, pieces, missing] = [message, [], message.piece.payloadSize];
    pieces.push(message.piece.data);
    missing -= message.piece.data.length;
    if (missing === 0) yield { ...batch, payload: Buffer.concat(pieces) };
  }
}

export class Client {
  constructor(address, token) {
    const definition = protoLoader.loadSync(PROTO, { longs: Number, defaults: true, oneofs: true });
    const { Replay } = grpc.loadPackageDefinition(definition).millpond.v1;
    this.stub = new Replay(address, grpc.credentials.createInsecure());
    this.metadata = new grpc.Metadata();
    if (token) this.metadata.set("authorization", `Bearer ${token}`);
  }

  /** Stores chunks of [T, B, ...] arrays in each of the tables, as one writer that then leaves. */
  async write(tables, chunks) {
    const call = this.stub.write(this.metadata);
    call.write({ open: { writerId: randomUUID(), tables, name: "node" } });
    for (const [index, arrays] of chunks.entries()) {
      const { fields, payload } = encode(arrays);
      const piece = { payloadSize: payload.length, data: payload.subarray(0, PIECE_BYTES) };
      call.write({ chunk: { sequence: index + 1, envelope: { fields } }, piece });
      for (let start = PIECE_BYTES; start < payload.length; start += PIECE_BYTES) {
        call.write({ piece: { data: payload.subarray(start, start + PIECE_BYTES) } });
      }
    }
    call.end();
    for await (const { refusal } of call) {
      if (refusal) throw new Error(`chunk ${refusal.sequence} was refused: ${refusal.reason}`);
    }
  }

  sampler(table, size) {
    return new Sampler(this.stub.sample(this.metadata), table, size);
  }

  close() {
    this.stub.close();
  }
}

/**
 * One Sample call, to a table with no max_lag. It does not reconnect, and it reads the server's
 * messages only within `next`, so close it when it is idle.
 */
class Sampler {
  #call;
  #messages;
  #used = 0;

  constructor(call, table, size) {
    this.#call = call;
    this.#messages = messagesOf(call);
    const samplerId = randomUUID();
    call.write({ open: { protocol: 2, table, size, samplerId, call: 1, uncompressed: true } });
  }

  /** Waits for the next batch, as {fields, info}. Returns null once the run is over. */
  async next() {
    this.#call.write({ want: { batch: this.#used + 1 } });
    let rewinding = false;
    for (;;) {
      const { value: message, done } = await this.#messages.next();
      if (done) return null;
      if (message.kind === "rewindWanted" && !rewinding) {
        rewinding = true;
        this.#call.write({ rewind: { batch: this.#used } });
      } else if (message.kind === "rewound") {
        rewinding = false;
      } else if (message.kind === "batch" && !rewinding) {
        const { number, envelope } = message.batch;
        this.#used = number;
        this.#call.write({ ack: { batch: number } });
        const { payload } = message;
        return { fields: decode(envelope.fields, payload), info: decode(envelope.info, payload) };
      }
    }
  }

  /** Sets the priorities of the windows that have these keys. */
  updatePriorities(keys, priorities) {
    const update = {
      keys: bytesOf(BigInt64Array.from(keys)),
      priorities: bytesOf(Float32Array.from(priorities)),
    };
    this.#call.write({ update });
  }

  /** Gives back the batches that were sent ahead, and waits until the server has them. */
  async close() {
    this.#call.end({ leave: { batch: this.#used } });
    while (!(await this.#messages.next()).done);
  }
}
