// The density of one marker in one sample against the reference's, chosen by a click on the heat map.

const densityElement = document.getElementById("density");
if (densityElement) setUpQuality(densityElement, page.densities);

function setUpQuality(element, data) {
  const [sampleList, markerList] = ["#density-sample", "#density-marker"].map((id) => element.querySelector(id));
  const [sampleBytes, referenceBytes] = [data.samples, data.reference].map((text) => atob(text));
  const heatmap = page.figures.quality;
  const markerLabels = heatmap.layout.xaxis.ticktext;

  // Heights are square roots of percentages, so that the spike at 0 does not flatten the positive cells.
  function buildCurve(name, bytes, histogramIndex, marker, style) {
    const bins = [...Array(data.bin_count).keys()];
    const y = bins.map((bin) => (10 * bytes.charCodeAt(histogramIndex * data.bin_count + bin)) / 255);
    const x = bins.map((bin) => Number((data.first_centres[marker] + bin * data.bin_widths[marker]).toFixed(2)));
    const customdata = y.map((height) => Number((height ** 2).toPrecision(2)));
    return { type: "scatter", mode: "lines", name, x, y, customdata, hovertemplate: "%{customdata}% of cells", ...style };
  }

  function build() {
    const [sample, marker] = [sampleList.selectedIndex, markerList.selectedIndex];
    const [partner, note] = [data.partners[[sample, marker]], heatmap.data[0].text[sample][marker]];
    const name = heatmap.layout.yaxis.ticktext[sample].trim() + (note ? `: ${note}` : "");
    const referenceStyle = { fill: "tozeroy", fillcolor: `${data.colours.reference}33`, line: { color: data.colours.reference, width: 1 } };
    const curves = [
      buildCurve("Reference", referenceBytes, marker, marker, referenceStyle),
      buildCurve(name, sampleBytes, sample * markerList.length + marker, marker, { line: { color: data.colours.sample, width: 2.5 } }),
    ];
    if (partner !== undefined) {
      const line = { color: data.colours.partner, width: 1.5, dash: "dash" };
      curves.push(buildCurve(`Reference's ${markerLabels[partner]}`, referenceBytes, partner, partner, { line }));
    }
    const percentages = [0, 1, 5, 10, 25, 50, 100];
    const layout = {
      height: 280,
      hovermode: "x unified",
      legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
      xaxis: { title: { text: `${markerLabels[marker]} (arcsinh)` }, showline: true, showgrid: false, ticks: "outside" },
      yaxis: { title: { text: "Share of cells" }, tickvals: percentages.map(Math.sqrt), ticktext: percentages.map((value) => `${value}%`) },
    };
    const table_columns = { Cells: "name", [layout.xaxis.title.text]: "x", "Share of cells (%)": "customdata" };
    return assembleFigure({ data: curves, layout, shared: {}, variants: {}, table_columns });
  }

  function handleClick({ points: [point] }) {
    [sampleList.selectedIndex, markerList.selectedIndex] = [point.y, point.x];
    draw();
    element.scrollIntoView({ block: "nearest" });
  }

  function listenForClicks(plot) {
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", handleClick);
  }

  [sampleList.selectedIndex, markerList.selectedIndex] = data.worst;
  const draw = mountFigure(element, build);
  for (const list of [sampleList, markerList]) list.addEventListener("change", draw);
  mountStoredFigure(document.querySelector("[data-figure=quality]"), { afterDraw: listenForClicks });
}
