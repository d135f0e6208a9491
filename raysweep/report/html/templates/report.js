// Draws each chart when it is scrolled near the viewport, sorts tables, and replaces missing images.
"use strict";

const HOVER_LABELS = JSON.parse(document.getElementById("hover-labels").textContent);
const AXIS_DEFAULTS = { gridcolor: "#edf0f4", zeroline: false, automargin: true, ticklabelstandoff: 4, title: { standoff: 8 } };
const PLOTLY_TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#3d4756" },
    margin: { l: 10, r: 14, t: 10, b: 10 },
    xaxis: AXIS_DEFAULTS,
    yaxis: AXIS_DEFAULTS,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", x: 0, tracegroupgap: 0 },
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#98a2b0", align: "left", font: { color: "#1b2430" } },
    annotationdefaults: { showarrow: false, font: { size: 11 } },
  },
};
const PLOTLY_CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  typesetMath: false,
  // An explicit list excludes Plotly's buttons that upload the chart.
  modeBarButtons: [["toImage", "autoScale2d", "resetScale2d"]],
};

function addHoverText({ trials, notes, ...trace }) {
  if (!trials) return trace;
  const hovertext = trials.map((trial, index) => HOVER_LABELS[trial] + (notes?.[index] ? `<br>${notes[index]}` : ""));
  return { ...trace, hovertext, hoverinfo: "text" };
}

function plotFigure(chart, { data, layout }, config = {}) {
  return Plotly.react(chart, data.map(addHoverText), { ...layout, template: PLOTLY_TEMPLATE }, { ...PLOTLY_CONFIG, ...config });
}

const pendingCharts = new Set(document.querySelectorAll(".chart"));

async function drawChart(chart) {
  if (!pendingCharts.delete(chart)) return;
  const figure = JSON.parse(chart.nextElementSibling.textContent);
  await (figure.axes ? plotParallelCoordinates(chart, figure, plotFigure) : plotFigure(chart, figure));
  chart.classList.add("drawn");
}

const observer = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => setTimeout(drawChart, 0, entry.target)),
  { rootMargin: "300px" },
);
pendingCharts.forEach((chart) => observer.observe(chart));
addEventListener("beforeprint", () => pendingCharts.forEach(drawChart));

function replaceMissingImage(image) {
  const samples = image.closest("#samples");
  image.replaceWith(Object.assign(document.createElement("span"), { className: "muted", textContent: image.alt }));
  if (samples) samples.hidden = !samples.querySelector("img");
}

for (const image of document.querySelectorAll(".gallery img")) {
  if (image.complete && !image.naturalWidth) replaceMissingImage(image);
  else image.addEventListener("error", () => replaceMissingImage(image));
}

const collator = new Intl.Collator(undefined, { numeric: true });

function sortTable(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const body = header.closest("table").tBodies[0];
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, text: cell.textContent, number: Number(cell.dataset.number ?? Infinity) };
  });
  // Empty cells are sorted last in both directions.
  entries.sort((a, b) => !a.text - !b.text || sign * (a.number - b.number || collator.compare(a.text, b.text)));
  body.replaceChildren(...entries.map(({ row }) => row));
}

for (const header of document.querySelectorAll(".sortable th")) header.addEventListener("click", () => sortTable(header));
