// Names and cells reach the page only as text nodes, never as markup.
const form = document.querySelector("form");
const chooser = document.querySelector(".drop input");
const model = fetch("model").then((response) => response.json());

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const number = (value) => Number(value.toPrecision(6)).toLocaleString("en", { maximumFractionDigits: 12 });
const row = (name, ...cells) => element("tr", {}, element("th", {}, name), ...cells.map((cell) => element("td", {}, cell)));

function bars(pairs) {
  const rows = pairs.sort((a, b) => b[1] - a[1]).slice(0, 12);
  const bar = (share) => element("div", { className: "bar", style: `width: ${16 * share}rem` });
  return element("table", {}, ...rows.map(([name, share]) => row(name, `${(100 * share).toFixed(1)}%`, bar(share))));
}

function shown(answer, { classes }) {
  const title = (text) => element("h2", {}, text);
  if (answer.png) {
    // A mask's values may be 0 and 1, which would both look black.
    const picture = element("img", { src: `data:image/png;base64,${answer.overlay ?? answer.png}`, alt: "The answer" });
    document.querySelector("#given").append(picture);
    const link = element("a", { href: `data:image/png;base64,${answer.png}`, download: "answer.png" }, "Save it");
    return [title(`${answer.width} x ${answer.height}`), link, ...(answer.shares ? [bars(Object.entries(answer.shares))] : [])];
  }
  if (answer.labels) return [title(answer.labels.join(", ") || "no label"), bars(Object.entries(answer.probabilities))];
  if ("label" in answer) {
    const whole = answer.output.length === classes.length && answer.output.every((value) => value >= 0 && value <= 1);
    const pairs = whole ? classes.map((name, at) => [name, answer.output[at]]) : [[answer.label, answer.probability]];
    return [title(answer.label), bars(pairs)];
  }
  if (answer.forecast) {
    const steps = answer.forecast.map((values, at) => row(answer.times[at], ...[values].flat().map(number)));
    return [title(Object.values(answer.series).join(", ") || "Forecast"), element("table", {}, ...steps)];
  }
  const values = answer.values ?? { ...answer.output.slice(0, 100) };
  return [title("Answer"), element("table", {}, ...Object.entries(values).map(([name, value]) => row(name, number(value))))];
}

const warnings = (answer) => (answer.warnings ?? []).map((text) => element("p", { className: "warning" }, text));

// An image travels in its cell, as a data URI.
function cellOf(field) {
  if (field.type !== "file") return field.value;
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(field.files[0]);
  });
}

async function ask(body, type) {
  const place = document.querySelector("#answer");
  place.replaceChildren("Working…");
  try {
    const response = await fetch("predict?overlay=1", { method: "POST", body, headers: { "Content-Type": type } });
    const [answers, facts] = [await response.json(), await model];
    if (!response.ok) throw new Error(answers.error);
    place.replaceChildren(...answers.flatMap((answer) => [...shown(answer, facts), ...warnings(answer)]));
  } catch (error) {
    place.replaceChildren(element("p", { className: "warning" }, error.message));
  }
}

function take(file) {
  if (!file) return;
  const preview = element("img", { src: URL.createObjectURL(file), alt: "", onerror: () => preview.remove() });
  document.querySelector("#given").replaceChildren(...(chooser.dataset.type === "text/csv" ? [] : [preview]));
  ask(file, chooser.dataset.type);
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const values = document.querySelector("#values");
  const fields = [...form.querySelectorAll("[data-column]")];
  const cells = await Promise.all(fields.map(async (field) => [field.dataset.column, await cellOf(field)]));
  const body = values ? { inputs: [values.value.trim().split(/\s+/).map(Number)] } : { rows: [Object.fromEntries(cells)] };
  ask(JSON.stringify(body), "application/json");
};

if (chooser) {
  chooser.onchange = () => take(chooser.files[0]);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    take(event.dataTransfer.files[0]);
  };
}
