// Back-gating: the selected population's cells in the selected sample, on pairs of its markers.

const backgatingElement = document.getElementById("backgating-figure");
if (backgatingElement) setUpBackgating(backgatingElement, page.backgating);

function setUpBackgating(element, data) {
  const populationList = element.querySelector("#backgating-population");
  const sampleList = element.querySelector("#backgating-sample");
  const sumCounts = (counts) => counts.reduce((total, count) => total + Math.max(count, 0), 0);

  // `text` has a byte for each cell and each of `markers`. Returns a row of values for each selected cell.
  function decodeCells(text, markers, isSelected = () => true) {
    const bytes = atob(text);
    const cells = [...Array(bytes.length / markers.length).keys()].filter(isSelected);
    return cells.map((cell) =>
      markers.map((marker, column) => {
        const fraction = bytes.charCodeAt(cell * markers.length + column) / 255;
        return Math.round(100 * (data.low[marker] + fraction * (data.high[marker] - data.low[marker]))) / 100;
      }),
    );
  }

  // A population's cells are in order of sample.
  function selectCells({ cells, markers, drawn, counts }) {
    if (sampleList.value === "") {
      const step = Math.ceil(sumCounts(drawn) / data.max_cells);
      return [decodeCells(cells, markers, (cell) => cell % step === 0), sumCounts(counts)];
    }
    const sample = Number(sampleList.value);
    const start = sumCounts(drawn.slice(0, sample));
    return [decodeCells(cells, markers, (cell) => start <= cell && cell < start + drawn[sample]), counts[sample]];
  }

  function formatMedian(cells, column) {
    const values = cells.map((cell) => cell[column]).sort((one, other) => one - other);
    return values.length ? ((values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2).toFixed(1) : "";
  }

  function buildAxis(population, column, domain, anchor) {
    const marker = population.markers[column];
    const range = [data.low[marker] - 0.2, data.high[marker] + 0.2];
    return { domain, anchor, range, title: { text: data.marker_labels[marker] }, showline: true, showgrid: false, ticks: "outside", ticklen: 3 };
  }

  // `along` names the axis that has the bounds, and `across` the panel's other axis.
  function buildGateLines(bounds, along, across, suffix) {
    return bounds.filter((bound) => bound !== null).map((bound) => ({
      type: "line",
      line: { color: data.colours.gate, width: 1, dash: "dash" },
      ...{ [`${along}ref`]: along + suffix, [`${along}0`]: bound, [`${along}1`]: bound },
      ...{ [`${across}ref`]: `${across}${suffix} domain`, [`${across}0`]: 0, [`${across}1`]: 1 },
    }));
  }

  function build() {
    const population = data.populations[populationList.value];
    const { markers } = population;
    const [cells, count] = selectCells(population);
    const reference = decodeCells(population.reference, markers);
    const background = decodeCells(data.background, [...data.markers.keys()], (cell) => data.background_labels[cell] !== population.index);
    element.querySelector("#backgating-count").textContent =
      count < 0 ? "This count is withheld." : `${cells.length.toLocaleString("en")} of ${count.toLocaleString("en")} cells drawn`;

    const series = [
      ["Reference: other cells", background.map((cell) => markers.map((marker) => cell[marker])), { color: data.colours.background, size: 3 }],
      [`Reference: ${population.label}`, reference, { color: data.colours.reference, size: 4.5, symbol: "circle-open", opacity: 0.45 }],
      [`Labelled ${population.label}`, cells, { color: population.colour, size: cells.length > 50 ? 4 : 7, opacity: 0.8 }],
    ];
    const layout = { height: 360, margin: { t: 30, r: 10 }, shapes: [], legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" } };
    const traces = data.domains.slice(0, Math.ceil(markers.length / 2)).flatMap(([suffix, xDomain, yDomain], panel) => {
      const [x, y] = 2 * panel + 1 < markers.length ? [2 * panel, 2 * panel + 1] : [0, 2 * panel];
      layout[`xaxis${suffix}`] = buildAxis(population, x, xDomain, `y${suffix}`);
      layout[`yaxis${suffix}`] = buildAxis(population, y, yDomain, `x${suffix}`);
      layout.shapes.push(...buildGateLines(population.bounds[x], "x", "y", suffix), ...buildGateLines(population.bounds[y], "y", "x", suffix));
      return series.map(([name, rows, marker]) => ({
        ...{ type: "scatter", mode: "markers", name, marker, legendgroup: name, showlegend: panel === 0 },
        ...{ x: rows.map((row) => row[x]), y: rows.map((row) => row[y]), xaxis: `x${suffix}`, yaxis: `y${suffix}` },
      }));
    });
    const table = {
      columns: ["Marker", "Gate", "Reference median", "Cohort median"],
      rows: markers.map((marker, column) => [
        data.markers[marker] + population.signs[column],
        population.gates[column],
        formatMedian(reference, column),
        formatMedian(cells, column),
      ]),
    };
    return assembleFigure({ data: traces, layout, shared: {}, variants: {}, table });
  }

  const draw = mountFigure(element, build);
  for (const list of [populationList, sampleList]) list.addEventListener("change", draw);
}
