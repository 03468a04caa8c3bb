// Bundles the panel into the Python package, for a widget to carry, and the JupyterLab plugin
// into lib/, from where Jupyter's builder makes the prebuilt extension in dist/.
import { readFile } from "node:fs/promises";
import { build } from "esbuild";

const licence = await readFile("node_modules/uplot/LICENSE", "utf8");
// The notice goes inside the bundle, since the bundle is also copied into saved notebooks.
const notice = `/*! Includes uPlot.\n\n${licence}*/`;

await build({
  entryPoints: [
    { in: "src/panel/index.ts", out: "panel" },
    { in: "src/panel/panel.css", out: "panel" },
  ],
  outdir: "../nbcluster/notebook/panel/static",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  banner: { js: notice, css: notice },
  logLevel: "warning",
});

await build({
  entryPoints: [{ in: "src/panel/loader.ts", out: "loader" }],
  outdir: "../nbcluster/notebook/panel/static",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  logLevel: "warning",
});

await build({
  entryPoints: [
    { in: "src/lab/index.ts", out: "index" },
    { in: "src/lab/lab.css", out: "index" },
  ],
  outdir: "lib",
  bundle: true,
  // JupyterLab shares these with its extensions.
  external: ["@codemirror/*", "@jupyterlab/*", "@lumino/*"],
  banner: { js: notice },
  format: "esm",
  target: "es2022",
  logLevel: "warning",
});
