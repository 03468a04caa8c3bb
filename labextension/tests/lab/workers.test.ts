import { expect, test } from "vitest";
import type { Worker } from "../../src/lab/protocol";
import { WorkerRow } from "../../src/lab/workers";

function shown(changes: Partial<Worker>): string {
  const row = new WorkerRow();
  const machine = { cpu_percent: 5, memory_used_bytes: 2 ** 30, memory_bytes: 2 ** 33 };
  row.update({ address: "a", host: "a", gpus: 2, threads: 1, run: null, ...machine, ...changes });
  for (const node of row.node.querySelectorAll("[hidden]")) node.remove();
  return row.node.textContent;
}

test("each GPU has its load and memory, as far as they are reported", () => {
  const text = shown({
    gpu_loads: [
      [91, 2 ** 31, 2 ** 34],
      [null, 0, 2 ** 34],
    ],
  });
  expect(text).toContain("GPU 091%VRAM2.0 GiB of 16.0 GiBGPU 1not reported");
  expect(text).not.toContain("nvidia-ml-py");
});

test("GPUs that cannot be measured say what to install", () => {
  expect(shown({ gpu_loads: [] })).toContain("install nvidia-ml-py");
  expect(shown({ gpus: 0, gpu_loads: [] })).not.toContain("nvidia-ml-py");
});
