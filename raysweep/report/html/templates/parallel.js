// Draws parallel coordinates as one line trace per color. Dragging along an axis filters the trials.
"use strict";

async function plotParallelCoordinates(chart, { axes, trials, colors, colorIndices }, plotFigure) {
  const [countLabel, resetButton] = chart.parentElement.querySelector(".filter").children;
  const rangesByAxis = new Map();
  const allIndices = [...trials.keys()];
  const hasManyTrials = trials.length > 100;

  function buildLineTrace(indices, color, attributes) {
    return {
      mode: "lines",
      x: indices.flatMap(() => [...axes.keys(), null]),
      y: indices.flatMap((index) => [...axes.map((axis) => axis.positions[index]), null]),
      line: { color, width: hasManyTrials ? 1 : 1.8 },
      ...attributes,
    };
  }

  const annotations = axes.flatMap((axis, x) => [
    // With more than 7 axes, titles alternate between two offsets, so that they do not overlap.
    { x, y: 1.05, yanchor: "bottom", yshift: axes.length > 7 ? 15 * (x % 2) : 0, text: `<b>${axis.title}</b>`, font: { size: 12 } },
    ...axis.ticks.map(([y, text]) => ({
      x,
      y,
      text,
      xanchor: x === axes.length - 1 ? "left" : "right",
      xshift: x === axes.length - 1 ? 3 : -3,
      borderpad: 0,
      bgcolor: "rgba(255,255,255,0.8)",
    })),
  ]);
  const minPositions = axes.map((axis) => Math.min(0, ...axis.ticks.map(([y]) => y)));
  const axisLines = minPositions.map((y0, x) => ({ type: "line", x0: x, x1: x, y0, y1: 1, line: { color: "#5d6878", width: 1 } }));

  function isSelected(index) {
    return [...rangesByAxis].every(([x, [low, high]]) => low <= axes[x].positions[index] && axes[x].positions[index] <= high);
  }

  function renderChart() {
    const selectedIndices = allIndices.filter(isSelected);
    countLabel.textContent = rangesByAxis.size ? `${selectedIndices.length} of ${trials.length} trials` : "";
    resetButton.hidden = !rangesByAxis.size;
    const selectedTraces = colors.map((color, colorIndex) => {
      const indices = selectedIndices.filter((index) => colorIndices[index] === colorIndex);
      const pointTrials = indices.flatMap((index) => Array(axes.length + 1).fill(trials[index]));
      return buildLineTrace(indices, color, { trials: pointTrials, opacity: colorIndex && !hasManyTrials ? 0.9 : 0.45 });
    });
    const rangeLines = [...rangesByAxis].map(([x, [y0, y1]]) => ({
      type: "line", x0: x, x1: x, y0, y1, opacity: 0.5, line: { color: "#e08a12", width: 12 },
    }));
    const layout = {
      xaxis: { visible: false, range: [-0.2, axes.length - 0.8] },
      yaxis: { visible: false, range: [Math.min(...minPositions) - 0.04, 1.18] },
      margin: { l: 60, r: 40, t: 0, b: 0 },
      showlegend: false,
      dragmode: "select",
      selectdirection: "d",
      selections: [],
      annotations,
      shapes: [...axisLines, ...rangeLines],
    };
    const unselectedTrace = buildLineTrace(allIndices.filter((index) => !isSelected(index)), "#edf0f4", { hoverinfo: "skip" });
    // Plotly emits selection events only if the chart has a marker trace.
    const hiddenMarkerTrace = { mode: "markers", x: [0], y: [0], opacity: 0, hoverinfo: "skip" };
    const data = [unselectedTrace, ...selectedTraces, hiddenMarkerTrace];
    return plotFigure(chart, { data, layout }, { modeBarButtons: [["toImage"]] });
  }

  function clearRanges() {
    rangesByAxis.clear();
    renderChart();
  }

  await renderChart();
  chart.on("plotly_selected", (event) => {
    if (!event?.range) return;
    const { x, y } = event.range;
    const axisIndex = Math.min(Math.max(Math.round((x[0] + x[1]) / 2), 0), axes.length - 1);
    rangesByAxis.set(axisIndex, [Math.min(...y), Math.max(...y)]);
    setTimeout(renderChart); // Defer until Plotly's drag handler has returned.
  });
  resetButton.addEventListener("click", clearRanges);
}
