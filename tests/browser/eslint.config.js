import js from "@eslint/js";
import globals from "globals";

const MARKUP_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML", "write"];

export default [
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { eqeqeq: "error" } },
  {
    files: ["tests/browser/*.js"],
    languageOptions: { globals: globals.node },
    rules: {
      "no-restricted-properties": [
        "error",
        { object: "page", property: "url", message: "It can be stale. Use addressOf." },
        { object: "page", property: "goBack", message: "It can end too early. Use goBack." },
      ],
    },
  },
  {
    files: ["tracer-user/**/*.js"],
    rules: {
      "no-restricted-properties": [
        "error",
        ...MARKUP_SINKS.map((property) => ({ property, message: "Names must stay text." })),
      ],
    },
  },
];
