import js from "@eslint/js";
import typescript from "typescript-eslint";

export default [
  { ignores: ["dist"] },
  js.configs.recommended,
  ...typescript.configs.recommendedTypeChecked.map((it) => ({ ...it, files: ["src/**/*.ts"] })),
  { files: ["src/**/*.ts"], languageOptions: { parserOptions: { projectService: true } } },
  { languageOptions: { globals: { AbortController: "readonly", Buffer: "readonly", process: "readonly" } } },
];
