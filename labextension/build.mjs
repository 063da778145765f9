// Compiles the sidebar for jupyter-builder, and bundles the same view for the inline widget.
import { build } from "esbuild";

const shared = { bundle: true, format: "esm", target: "es2022", loader: { ".svg": "text", ".css": "text" } };

await build({ ...shared, entryPoints: ["src/index.ts"], outfile: "lib/index.js", packages: "external" });
await build({
  ...shared,
  entryPoints: ["src/widget.ts"],
  outfile: "../ipy_torchenv/panel/static/widget.js",
  minify: true,
});
