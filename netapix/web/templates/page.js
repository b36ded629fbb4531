// Names and cells reach the page only as text nodes, never as markup.
const form = document.querySelector("form");
const fileInput = document.querySelector(".drop input");
const model = fetch("model").then((response) => response.json());

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const formatNumber = (value) => Number(value.toPrecision(6)).toLocaleString("en", { maximumFractionDigits: 12 });
const row = (name, ...cells) => element("tr", {}, element("th", {}, name), ...cells.map((cell) => element("td", {}, cell)));

function barChart(pairs) {
  const rows = pairs.sort((a, b) => b[1] - a[1]).slice(0, 12);
  const bar = (share) => element("div", { className: "bar", style: `width: ${16 * share}rem` });
  return element("table", {}, ...rows.map(([name, share]) => row(name, `${(100 * share).toFixed(1)}%`, bar(share))));
}

function renderAnswer(answer, { classes }) {
  const title = (text) => element("h2", {}, text);
  if (answer.png) {
    // A mask's values may be 0 and 1, which would both look black.
    const picture = element("img", { src: `data:image/png;base64,${answer.overlay ?? answer.png}`, alt: "The answer" });
    document.querySelector("#given").append(picture);
    const link = element("a", { href: `data:image/png;base64,${answer.png}`, download: "answer.png" }, "Save it");
    return [title(`${answer.width} x ${answer.height}`), link, ...(answer.shares ? [barChart(Object.entries(answer.shares))] : [])];
  }
  if (answer.labels) return [title(answer.labels.join(", ") || "no label"), barChart(Object.entries(answer.probabilities))];
  if ("label" in answer) {
    const hasAllProbabilities = answer.output.length === classes.length && answer.output.every((value) => value >= 0 && value <= 1);
    const pairs = hasAllProbabilities ? classes.map((name, index) => [name, answer.output[index]]) : [[answer.label, answer.probability]];
    return [title(answer.label), barChart(pairs)];
  }
  if (answer.forecast) {
    const steps = answer.forecast.map((values, index) => row(answer.times[index], ...[values].flat().map(formatNumber)));
    return [title(Object.values(answer.series).join(", ") || "Forecast"), element("table", {}, ...steps)];
  }
  const values = answer.values ?? { ...answer.output.slice(0, 100) };
  return [title("Answer"), element("table", {}, ...Object.entries(values).map(([name, value]) => row(name, formatNumber(value))))];
}

const renderWarnings = (answer) => (answer.warnings ?? []).map((text) => element("p", { className: "warning" }, text));

// An image travels in its cell, as a data URI.
function readField(field) {
  if (field.type !== "file") return field.value;
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(field.files[0]);
  });
}

async function predict(body, type) {
  const container = document.querySelector("#answer");
  container.replaceChildren("Working…");
  try {
    const response = await fetch("predict?overlay=1", { method: "POST", body, headers: { "Content-Type": type } });
    const answers = await response.json();
    const description = await model;
    if (!response.ok) throw new Error(answers.error);
    container.replaceChildren(...answers.flatMap((answer) => [...renderAnswer(answer, description), ...renderWarnings(answer)]));
  } catch (error) {
    container.replaceChildren(element("p", { className: "warning" }, error.message));
  }
}

function predictFile(file) {
  if (!file) return;
  const preview = element("img", { src: URL.createObjectURL(file), alt: "", onerror: () => preview.remove() });
  document.querySelector("#given").replaceChildren(...(fileInput.dataset.type === "text/csv" ? [] : [preview]));
  predict(file, fileInput.dataset.type);
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const values = document.querySelector("#values");
  const fields = [...form.querySelectorAll("[data-column]")];
  const cells = await Promise.all(fields.map(async (field) => [field.dataset.column, await readField(field)]));
  const body = values ? { inputs: [values.value.trim().split(/\s+/).map(Number)] } : { rows: [Object.fromEntries(cells)] };
  predict(JSON.stringify(body), "application/json");
};

if (fileInput) {
  fileInput.onchange = () => predictFile(fileInput.files[0]);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    predictFile(event.dataTransfer.files[0]);
  };
}
