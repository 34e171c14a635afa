// Fits a figure, as Plotly data and layout, to the width of a screen, a saved image or a printed page.

const DESIGN_WIDTH = 1100;
const LEGEND_ROW_HEIGHT = 19;
const MIN_PLOT_WIDTH = 160;
const MAX_REQUIRED_PANEL_WIDTH = 230;
const textContext = document.createElement("canvas").getContext("2d");

// As escape_label in figure.py.
const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;").replaceAll("$", "&#36;");

// Reverses escapeLabel, after removing Plotly's tags.
function toPlainText(label) {
  const entities = { lt: "<", gt: ">", amp: "&", "#36": "$" };
  const untagged = String(label).replaceAll("<br>", " ").replace(/<[^>]*>/g, "");
  return untagged.replace(/&(lt|gt|amp|#36);/g, (_, name) => entities[name]).trim();
}

function measureLabels(labels, fontSize = 12, weight = "normal") {
  textContext.font = `${weight} ${fontSize}px ${page.style.layout.font.family}`;
  return labels.reduce((width, label) => Math.max(width, textContext.measureText(toPlainText(label)).width), 0);
}

// Returns the width of a vertical legend, and the height of a horizontal one that is `width` wide.
function measureLegend(names, width) {
  const entryWidth = measureLabels(names, 11) + 50;
  const columnCount = Math.max(1, Math.floor(width / entryWidth));
  return { entryWidth, wrappedHeight: LEGEND_ROW_HEIGHT * Math.ceil(names.length / columnCount) };
}

const getAxisId = (trace, letter) => trace[`${letter}axis`] ?? letter;
const getAxisKey = (id) => `${id[0]}axis${id.slice(1)}`;

function getTickLabels({ data, layout }, id) {
  const axis = layout[getAxisKey(id)] ?? {};
  if (axis.showticklabels === false) return [];
  const values = data.filter((trace) => getAxisId(trace, id[0]) === id).flatMap((trace) => trace[id[0]] ?? []);
  return axis.ticktext ?? [...new Set(values.filter((value) => typeof value === "string"))];
}

// A panel is a pair of axes, with the annotations that lie nearest to it, such as its title.
function findPanels({ data, layout }) {
  const pairs = new Set(data.map((trace) => `${getAxisId(trace, "x")} ${getAxisId(trace, "y")}`));
  const panels = [...pairs].map((pair) => {
    const [x, y] = pair.split(" ");
    const [xDomain, yDomain] = [x, y].map((id) => layout[getAxisKey(id)]?.domain ?? [0, 1]);
    return { x, y, xDomain, yDomain, annotations: [] };
  });
  const measureGap = (value, [low, high]) => Math.max(low - value, value - high, 0);
  for (const annotation of panels.length ? (layout.annotations ?? []) : []) {
    const gaps = panels.map((panel) =>
      ["x", "y"].reduce((sum, letter) => {
        const id = (annotation[`${letter}ref`] ?? letter).split(" ")[0];
        return sum + (id === "paper" ? measureGap(annotation[letter], panel[`${letter}Domain`]) : 2 * (id !== panel[letter]));
      }, 0),
    );
    panels[gaps.indexOf(Math.min(...gaps))].annotations.push(annotation);
  }
  return panels;
}

const countColumns = (panels) => Math.max(new Set(panels.map((panel) => panel.xDomain[0])).size, 1);
const computeMinPanelWidth = (panels) => Math.min(MAX_REQUIRED_PANEL_WIDTH, (0.92 * DESIGN_WIDTH) / countColumns(panels));

// Panels can be moved apart only if no two share or overlay an axis.
function arePanelsSeparable({ layout }, panels) {
  const ids = panels.flatMap((panel) => [panel.x, panel.y]);
  return panels.length > 1 && new Set(ids).size === ids.length && !ids.some((id) => layout[getAxisKey(id)]?.overlaying);
}

const measureRowLabels = (figure, { y }) => measureLabels(getTickLabels(figure, y), figure.layout[getAxisKey(y)]?.tickfont?.size);

// Whether the panels are too narrow at `width`, or the row names of one would cover its left neighbour.
function arePanelsCrowded(figure, panels, width) {
  const coversNeighbour = (panel) => {
    const gaps = panels.map((other) => panel.xDomain[0] - other.xDomain[1]).filter((gap) => gap >= 0);
    return measureRowLabels(figure, panel) > Math.min(...gaps) * (width - 60);
  };
  return countColumns(panels) * computeMinPanelWidth(panels) > width || panels.some(coversNeighbour);
}

// Returns the column count that fits `width`, and the pixels that one row of panels needs.
function planGrid(figure, panels, width) {
  const minWidth = Math.max(computeMinPanelWidth(panels), ...panels.map((panel) => measureRowLabels(figure, panel) + 140));
  const maxColumnCount = Math.min(countColumns(panels), Math.max(1, Math.floor(width / minWidth)));
  const columnCount = Math.ceil(panels.length / Math.ceil(panels.length / maxColumnCount));
  const span = Math.max(...panels.map(({ yDomain }) => yDomain[1] - yDomain[0]));
  const xLabelWidth = measureLabels(panels.flatMap((panel) => getTickLabels(figure, panel.x)), 11);
  const [top, bottom] = [26, 44 + Math.round(xLabelWidth / 4)];
  return { columnCount, top, bottom, rowHeight: top + Math.max(120, Math.round(span * (figure.layout.height - 80))) + bottom };
}

// Returns a figure of `panels` alone, in a new grid.
function arrangePanels(figure, panels, width, { columnCount, top, bottom, rowHeight }) {
  const height = rowHeight * Math.ceil(panels.length / columnCount);
  const layout = Object.fromEntries(Object.entries(figure.layout).filter(([key]) => !/^[xy]axis/.test(key)));
  const ids = new Set(panels.flatMap((panel) => [panel.x, panel.y]));
  layout.shapes = layout.shapes?.filter(({ xref = "x", yref = "y" }) => [xref, yref].some((ref) => ids.has(ref.split(" ")[0])));
  Object.assign(layout, { height, margin: { l: 0, r: 0, t: 0, b: 0 }, annotations: [] });
  panels.forEach((panel, index) => {
    const [column, row] = [index % columnCount, Math.floor(index / columnCount)];
    const [xAxis, yAxis] = [panel.x, panel.y].map((id) => figure.layout[getAxisKey(id)] ?? {});
    const labelWidth = Math.max(measureRowLabels(figure, panel), 32);
    const inset = Math.min(labelWidth + (yAxis.title?.text ? 24 : 10), (0.6 * width) / columnCount);
    const xDomain = [column / columnCount + inset / width, (column + 1) / columnCount - 12 / width];
    const yDomain = [1 - ((row + 1) * rowHeight - bottom) / height, 1 - (row * rowHeight + top) / height];
    layout[getAxisKey(panel.x)] = { ...xAxis, domain: xDomain, anchor: panel.y, automargin: false };
    layout[getAxisKey(panel.y)] = { ...yAxis, domain: yDomain, anchor: panel.x, automargin: false };
    for (const original of panel.annotations) {
      const annotation = { ...original };
      for (const letter of ["x", "y"].filter((letter) => original[`${letter}ref`] === "paper")) {
        const [low, high] = panel[`${letter}Domain`];
        annotation[letter] = (original[letter] - low) / (high - low);
        annotation[`${letter}ref`] = `${panel[letter]} domain`;
      }
      const isTitle = annotation.xref?.endsWith("domain") && annotation.x <= 0 && annotation.y >= 1;
      layout.annotations.push(isTitle ? { ...annotation, xshift: -30 } : annotation);
    }
  });
  const arranged = { data: figure.data.filter((trace) => ids.has(getAxisId(trace, "x"))), layout };
  if (layout.legend?.orientation === "h" && getLegendNames(arranged).length) layout.height += 30;
  return arranged;
}

function getLegendNames({ data, layout }) {
  const names = data.filter((trace) => trace.showlegend !== false && trace.type !== "heatmap").map((trace) => trace.name ?? "");
  return (layout.showlegend ?? data.length > 1) ? names : [];
}

// A legend moves below the plot where it would squeeze the plot or scroll: an image cannot be scrolled.
function placeLegend(figure, width) {
  const names = getLegendNames(figure);
  const layout = { ...figure.layout, width, legend: { ...figure.layout.legend, maxheight: 1 } };
  const { entryWidth, wrappedHeight } = measureLegend(names, width - 100);
  if (layout.legend.orientation === "h") {
    layout.height += Math.max(0, wrappedHeight - measureLegend(names, DESIGN_WIDTH - 100).wrappedHeight);
  } else if (names.length && (width - entryWidth < 440 || LEGEND_ROW_HEIGHT * names.length + 80 > layout.height)) {
    Object.assign(layout.legend, { orientation: "h", x: 0, xanchor: "left", y: 0, yref: "container", yanchor: "bottom" });
    if (layout.legend.title) layout.legend.title = { ...layout.legend.title, side: "top" };
    layout.height = Math.min(layout.height, Math.max(width, 360)) + wrappedHeight + 30;
  }
  return { data: figure.data, layout };
}

// Below this width, tick labels would overlap or leave the plot too little room.
function computeMinWidth(figure, panels) {
  if (arePanelsSeparable(figure, panels)) return 0;
  const heatmap = figure.data.find((trace) => trace.type === "heatmap");
  const columnWidth = Math.max(16, heatmap?.texttemplate ? measureLabels([...new Set(heatmap.text?.flat())], heatmap.textfont?.size) + 3 : 0);
  const plotWidth = Math.max(MIN_PLOT_WIDTH, columnWidth * getTickLabels(figure, "x").length);
  const marginWidth = measureLabels(getTickLabels(figure, "y")) + (heatmap ? 130 : 60);
  return Math.ceil(Math.max(plotWidth + marginWidth, countColumns(panels) * computeMinPanelWidth(panels)));
}

// Plotly centres an axis title on its axis and never wraps it, so a long one would leave the figure.
function wrapAxisTitle({ data, layout }, axisLength) {
  const text = layout.xaxis?.title?.text ?? "";
  if (measureLabels([text], 14) <= axisLength + 40 || text.includes("<")) return { data, layout };
  const wrapped = text.replace(new RegExp(`^(.{${Math.floor(text.length * 0.4)},}?) `), "$1<br>");
  return { data, layout: mergeDeep(layout, { xaxis: { title: { text: wrapped } } }) };
}

// On a phone, long row names would fill the screen. The table of values keeps them whole.
function shortenRowLabels({ data, layout }) {
  const shorten = (label) => label.replace(/^([^<&]{7})[^<&]{3,}([^<&]{20})/, "$1…$2");
  const keys = Object.keys(layout).filter((key) => key.startsWith("yaxis") && layout[key].ticktext);
  const axes = keys.map((key) => [key, { ticktext: layout[key].ticktext.map((label) => shorten(String(label))) }]);
  return { data, layout: mergeDeep(layout, Object.fromEntries(axes)) };
}

// Adds `text` above the figure, in lines that fit its width.
function addTitle({ data, layout }, text) {
  const lines = text.match(new RegExp(`\\S.{0,${Math.floor(layout.width / 8)}}(?=\\s|$)|\\S+`, "g")).map(escapeLabel);
  const title = { text: lines.join("<br>"), font: { size: 13 }, x: 0.02, y: 1, yref: "container", yanchor: "top", pad: { t: 16 } };
  const addedHeight = 17 * lines.length + 14 + (layout.legend.y >= 1 ? 20 : 0);
  const margin = { ...layout.margin, t: (layout.margin?.t ?? page.style.layout.margin.t) + addedHeight };
  return { data, layout: { ...layout, title, margin, height: layout.height + addedHeight } };
}

// The result may be wider than `availableWidth`. A screen then scrolls it, and a printed page scales it.
function fitFigure(original, availableWidth, medium) {
  const figure = medium === "screen" && availableWidth < 500 ? shortenRowLabels(original) : original;
  const panels = findPanels(figure);
  const width = Math.max(availableWidth, computeMinWidth(figure, panels));
  if (arePanelsSeparable(figure, panels) && arePanelsCrowded(figure, panels, width)) {
    return placeLegend(arrangePanels(figure, panels, width, planGrid(figure, panels, width)), width);
  }
  return placeLegend(wrapAxisTitle(figure, width - measureLabels(getTickLabels(figure, "y")) - 70), width);
}

function splitIntoChunks(items, size) {
  return Array.from({ length: Math.ceil(items.length / size) }, (_, index) => items.slice(index * size, (index + 1) * size));
}

// Returns one figure for each printed page, so that no page break cuts a panel or a labelled row.
function paginateFigure(figure, width, height) {
  const fitted = fitFigure(figure, width);
  const maxHeight = (height * fitted.layout.width) / width;
  if (fitted.layout.height <= maxHeight) return [fitted];
  const panels = findPanels(figure);
  if (arePanelsSeparable(figure, panels)) {
    const grid = planGrid(figure, panels, width);
    const chunks = splitIntoChunks(panels, grid.columnCount * Math.max(1, Math.floor((height - 30) / grid.rowHeight)));
    return chunks.map((chunk) => placeLegend(arrangePanels(figure, chunk, width, grid), width));
  }
  const [rowCount, { yaxis = {} }] = [getTickLabels(figure, "y").length, fitted.layout];
  if (rowCount < 2 || panels.length > 1) return [fitted];
  const [bottom, top] = yaxis.range ?? (yaxis.autorange === "reversed" ? [rowCount - 0.5, -0.5] : [-0.5, rowCount - 0.5]);
  const rows = Array.from({ length: Math.round(Math.abs(bottom - top)) }, (_, row) => row);
  const [marginHeight, step] = [200, Math.sign(bottom - top)];
  const rowHeight = Math.max(15, (fitted.layout.height - marginHeight) / rows.length);
  const pageCount = Math.ceil((rowHeight * rows.length) / (maxHeight - marginHeight));
  return splitIntoChunks(rows, Math.ceil(rows.length / pageCount)).map((chunk) => {
    const range = [top + step * (chunk.at(-1) + 1), top + step * chunk[0]];
    const size = { height: marginHeight + rowHeight * chunk.length };
    return { data: fitted.data, layout: structuredClone({ ...fitted.layout, ...size, yaxis: { ...yaxis, range, autorange: false } }) };
  });
}
