import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: ["tests/**/*.test.ts"],
    environment: "jsdom",
    // Starting jsdom takes longer than all the tests, so the files share one.
    isolate: false,
    maxWorkers: 1,
    mockReset: true,
  },
});
