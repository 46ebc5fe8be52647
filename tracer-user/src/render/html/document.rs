//! Puts data, scripts and styles into one file that may load nothing else.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::columns::Columns;
use crate::render::interner::Interner;
use crate::render::paths::Paths;
use crate::render::printable;

macro_rules! page_files {
    ($($name:literal),* $(,)?) => { concat!($(include_str!(concat!("page/", $name))),*) };
}
pub(super) use page_files;

/// In these lists, each file comes after those that it imports.
const SCRIPTS: &str = page_files![
    "dom.js",
    "format.js",
    "data.js",
    "state.js",
    "shell.js",
    "tree.js",
    "paint.js",
    "flame.js",
];
const STYLES: &str = page_files!["theme.css", "controls.css", "page.css", "flame.css"];

/// The files that one kind of page adds to the common ones.
pub struct Page {
    pub scripts: &'static str,
    pub styles: &'static str,
}

impl Page {
    /// `page/types.d.ts` describes `data`.
    pub fn write(
        &self,
        mut data: Value,
        paths: &Paths,
        mut columns: Columns,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        data["paths"] = path_data(paths, &mut columns);
        make_printable(&mut data);
        // Without a `<`, no name can end the element that holds it.
        let data = data.to_string().replace('<', "\\u003c");
        let columns = BASE64_STANDARD.encode(columns.compress()?);
        let script = without_imports(&[SCRIPTS, self.scripts].concat());
        let style = [STYLES, self.styles].concat();
        let [script_hash, style_hash] =
            [&script, &style].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
        write!(
            out,
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>stalltrace</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main><header><p>This report needs JavaScript. If it stays empty, save the file and open it in a browser.</p></header></main>
<script id="data" type="application/json">{data}</script>
<script id="columns" type="text/plain">{columns}</script>
<script type="module">{script}</script>
</body>
</html>
"#
        )
    }
}

pub fn list<T>(items: impl IntoIterator<Item = T>, each: impl FnMut(T) -> Value) -> Value {
    items.into_iter().map(each).collect()
}

fn path_data(paths: &Paths, columns: &mut Columns) -> Value {
    let (labels, steps) = (&paths.labels.values, &paths.steps.values);
    let mut strings = Interner::default();
    json!({
        "label_name": labels.iter().map(|label| &label.name).collect::<Vec<_>>(),
        "label_kind": columns.add(labels.iter().map(|label| label.kind as u8)),
        "label_inlined": columns.add(labels.iter().map(|label| label.inlined)),
        "frame_label": columns.add(steps.iter().map(|step| step.label)),
        "frame_module": columns.add(steps.iter().map(|step| strings.id(step.module))),
        "frame_file": columns.add(steps.iter().map(|step| strings.id(step.file))),
        "frame_line": columns.add(steps.iter().map(|step| step.line)),
        "strings": strings.values,
        "lengths": columns.add(paths.iter().map(|path| path.len() as u64)),
        "frames": columns.add(paths.iter().flatten().copied()),
    })
}

fn make_printable(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(make_printable),
        Value::Object(fields) => fields.values_mut().for_each(make_printable),
        _ => {}
    }
}

/// The files are modules for the sake of the type checker. Joined, they share one scope.
fn without_imports(modules: &str) -> String {
    let mut in_import = false;
    let kept = modules.lines().filter(|line| {
        let dropped = in_import || line.starts_with("import ");
        in_import = dropped && !line.ends_with(';');
        !dropped
    });
    kept.flat_map(|line| [line, "\n"]).collect()
}
