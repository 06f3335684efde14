// Serves onnxruntime-web on Dawn, Chromium's WebGPU, for `scripts/real_backends.py`.
// Its arguments are the folder of the npm packages, the bundle, and "no-f16" to hide that feature.
// Each request and each answer is a line of JSON, with the bytes of a model or a tensor in base64.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const [folder, bundle, option] = process.argv.slice(2);
const dawn = await import(createRequire(`${folder}/`).resolve("webgpu"));
Object.assign(globalThis, dawn.globals);
const gpu = dawn.create([]);

async function requestAdapter() {
  const adapter = await gpu.requestAdapter();
  const features = new Set(adapter.features);
  if (option === "no-f16") features.delete("shader-f16");
  return Object.defineProperty(adapter, "features", { value: features });
}
Object.defineProperty(globalThis, "navigator", { value: { gpu: { requestAdapter } } });

// Dawn's binding refuses a view of WebAssembly's shared memory, so it gets a copy.
const { writeBuffer } = GPUQueue.prototype;
GPUQueue.prototype.writeBuffer = function (target, offset, source, start = 0, length = undefined) {
  const view = ArrayBuffer.isView(source) ? source : new Uint8Array(source);
  writeBuffer.call(this, target, offset, view.slice(start, length && start + length));
};
// Dawn settles its promises only while the event loop turns.
setInterval(() => {}, 2);

const files = {
  default: ["ort.bundle.min.mjs", "ort-wasm-simd-threaded.jsep.wasm"],
  native: ["ort.webgpu.bundle.min.mjs", "ort-wasm-simd-threaded.asyncify.wasm"],
};
const [script, wasm] = files[bundle].map((name) => `${folder}/node_modules/onnxruntime-web/dist/${name}`);
const ort = await import(script);
Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary: readFileSync(wasm) });

const ARRAYS = { float16: Uint16Array, float32: Float32Array, int32: Int32Array, int64: BigInt64Array };
const decoded = (text) => new Uint8Array(Buffer.from(text, "base64"));
let session;

const methods = {
  async open(model) {
    await session?.release();
    session = undefined;
    session = await ort.InferenceSession.create(decoded(model), { executionProviders: ["webgpu"] });
    return [];
  },
  async run(feeds) {
    for (const [name, [type, shape, text]] of Object.entries(feeds))
      feeds[name] = new ort.Tensor(type, new (ARRAYS[type] ?? Uint8Array)(decoded(text).buffer), shape);
    const results = await session.run(feeds);
    return session.outputNames.map((name) => {
      const { type, dims, data } = results[name];
      return [type, dims, Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64")];
    });
  },
};

for await (const line of createInterface({ input: process.stdin })) {
  const [method, argument] = JSON.parse(line);
  const answer = await methods[method](argument).then((result) => [true, result], (error) => [false, `${error}`]);
  process.stdout.write(`${JSON.stringify(answer)}\n`);
}
process.kill(process.pid, "SIGKILL"); // Dawn would keep the process alive.
