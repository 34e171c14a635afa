// Each figure's values: a table under it, its CSV file, and reading it with the arrow keys.

const TABLE_PAGE_ROWS = 100;

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function download(url, name) {
  createElement("a", { href: url, download: name }).click();
}

// The apostrophe keeps a spreadsheet from running a field as a formula, as in io/safe_text.py.
function formatCsvField(value) {
  const text = String(value ?? "");
  const escaped = typeof value === "string" && new RegExp(`^${page.formula}`).test(text) ? `'${text}` : text;
  return /[",;\r\n]/.test(escaped) ? `"${escaped.replaceAll('"', '""')}"` : escaped;
}

function downloadCsv(rows, name) {
  const text = rows.map((row) => `${row.map(formatCsvField).join(",")}\r\n`).join("");
  // Excel needs the byte-order mark to read UTF-8.
  download(URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })), name);
}

// Returns a trace's coordinates on one axis, as their tick labels if all of them have one.
function getCoordinates(trace, letter, layout, count) {
  const { tickvals = [], ticktext } = layout[getAxisKey(getAxisId(trace, letter))] ?? {};
  const values = trace[letter] ?? Array.from({ length: count }, (_, index) => index);
  const labels = new Map(tickvals.map((value, index) => [value, ticktext?.[index]]));
  const hasLabels = values.every((value) => typeof value === "number" && labels.get(value) !== undefined);
  return hasLabels ? values.map((value) => labels.get(value)) : values;
}

// Returns a function for each point of `trace`, which gives the point's value of an attribute.
function listPoints(trace, layout) {
  if (trace.type === "heatmap") {
    const [x, y] = [getCoordinates(trace, "x", layout, trace.z[0].length), getCoordinates(trace, "y", layout, trace.z.length)];
    const getValue = (row, column) => (name) => ({ x: x[column], y: y[row] })[name] ?? trace[name]?.[row]?.[column];
    return trace.z.flatMap((values, row) => values.flatMap((z, column) => (z === null ? [] : getValue(row, column))));
  }
  const count = (trace.x ?? trace.y ?? []).length;
  const attributes = { ...trace, x: getCoordinates(trace, "x", layout, count), y: getCoordinates(trace, "y", layout, count) };
  return Array.from({ length: count }, (_, index) => (name) => (Array.isArray(attributes[name]) ? attributes[name][index] : attributes[name]));
}

function tabulateHeatmap(trace, layout) {
  const formatCell = (z, text) => (typeof text === "string" && text ? `${z ?? ""} ${text}` : z);
  const rowNames = getCoordinates(trace, "y", layout, trace.z.length);
  return {
    columns: [layout.yaxis?.title?.text ?? "", ...getCoordinates(trace, "x", layout, trace.z[0].length)],
    rows: trace.z.map((values, row) => [rowNames[row], ...values.map((z, column) => formatCell(z, trace.text?.[row]?.[column]))]),
  };
}

function tabulateAttributes(traces, layout, attributes) {
  const paths = Object.values(attributes).map((path) => path.split("."));
  const readRow = (getValue) => paths.map(([name, index]) => (index ? getValue(name)?.[index] : getValue(name)));
  return { columns: Object.keys(attributes), rows: traces.flatMap((trace) => listPoints(trace, layout).map(readRow)) };
}

// An axis's title heads its column. Where the panels' titles differ, they get a column of their own.
function tabulatePoints(traces, layout) {
  const panels = findPanels({ data: traces, layout });
  const getTitle = (trace, letter) => layout[getAxisKey(getAxisId(trace, letter))]?.title?.text;
  const described = traces.map((trace) => {
    const panel = panels.length > 1 && panels.find(({ x, y }) => x === getAxisId(trace, "x") && y === getAxisId(trace, "y"));
    return { ...trace, panel: panel.annotations?.[0]?.text, xTitle: getTitle(trace, "x"), yTitle: getTitle(trace, "y") };
  });
  const attributes = { Panel: "panel", Series: "name", Point: "hovertext" };
  for (const letter of ["x", "y"]) {
    const titles = [...new Set(traces.map((trace) => getTitle(trace, letter)))];
    if (titles.length > 1) attributes[`${letter} axis`] = `${letter}Title`;
    attributes[titles.length === 1 && titles[0] && !(titles[0] in attributes) ? titles[0] : letter] = letter;
  }
  const { columns, rows } = tabulateAttributes(described, layout, attributes);
  return { columns, rows: rows.filter((row) => !row.includes(null)) }; // A null is a gap in a line.
}

// Returns a figure's values as plain text and numbers.
function tabulateFigure({ data, layout, table, tableColumns }) {
  if (table) return table;
  const traces = data.filter((trace) => trace.hoverinfo !== "skip");
  const heatmap = traces.find((trace) => trace.type === "heatmap");
  let values;
  if (tableColumns) values = tabulateAttributes(traces, layout, tableColumns);
  else values = heatmap ? tabulateHeatmap(heatmap, layout) : tabulatePoints(traces, layout);
  const isUsed = values.columns.map((_, column) => !values.rows.length || values.rows.some((row) => (row[column] ?? "") !== ""));
  const cleanRow = (row) => row.filter((_, column) => isUsed[column]).map((cell) => (typeof cell === "string" ? toPlainText(cell) : cell));
  return { columns: cleanRow(values.columns), rows: values.rows.map(cleanRow) };
}

const numberFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 12 });

function formatValue(value) {
  if (typeof value !== "number") return String(value ?? "–");
  return value !== 0 && Math.abs(value) < 1e-4 ? value.toExponential(2) : numberFormat.format(value);
}

// Appends the collapsed table to `element`. Returns it, and the function that fills it again.
function addValueTable(element, name, getTable) {
  const filter = createElement("input", { type: "text", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  const [status, table] = [createElement("span", { className: "note" }), createElement("table")];
  const [moreButton, csvButton] = ["Show more", "Save as CSV"].map((text) => createElement("button", {}, text));
  const controls = createElement("div", { className: "controls" }, filter, csvButton, status, moreButton);
  const scroller = createElement("div", { className: "rows", tabIndex: 0 }, table);
  const details = createElement("details", { className: "values" }, createElement("summary", {}, "Values"), controls, scroller);
  let rowLimit = TABLE_PAGE_ROWS;

  function render() {
    if (!details.open) return;
    const { columns, rows } = getTable();
    const query = filter.value.trim().toLowerCase();
    const matches = rows.filter((row) => row.join(" ").toLowerCase().includes(query));
    const createRow = (tag, row) => createElement("tr", {}, ...row.map((cell) => createElement(tag, {}, formatValue(cell))));
    const body = matches.slice(0, rowLimit).map((row) => createRow("td", row));
    table.replaceChildren(createElement("thead", {}, createRow("th", columns)), createElement("tbody", {}, ...body));
    status.textContent = `${formatValue(body.length)} of ${formatValue(matches.length)} rows`;
    moreButton.hidden = matches.length <= rowLimit;
  }

  details.addEventListener("toggle", render);
  filter.addEventListener("input", render);
  moreButton.addEventListener("click", () => {
    rowLimit *= 5;
    render();
  });
  csvButton.addEventListener("click", () => downloadCsv([getTable().columns, ...getTable().rows], `${name}.csv`));
  element.append(details);
  return { details, render };
}

// While `plot` has the focus, the arrow keys move through its table, and the page's status line reads it.
function addKeyboardReader(plot, details, getTable) {
  const readout = document.getElementById("readout");
  const moves = { ArrowDown: [1, 0], ArrowUp: [-1, 0], ArrowRight: [0, 1], ArrowLeft: [0, -1], PageDown: [10, 0], PageUp: [-10, 0] };
  Object.assign(moves, { End: [Infinity, 0], Home: [-Infinity, 0] });
  const maxReadColumns = 7;
  let [row, column] = [0, 1];

  function read([rowStep, columnStep]) {
    const { columns, rows } = getTable();
    const isWide = columns.length > maxReadColumns;
    row = Math.max(Math.min(row + rowStep + (isWide ? 0 : columnStep), rows.length - 1), 0);
    column = Math.max(Math.min(column + columnStep, columns.length - 1), 1);
    const indices = rows.length ? (isWide ? [0, column] : [...columns.keys()]) : [];
    const cells = indices.map((index) => [columns[index], formatValue(rows[row][index])].filter(Boolean).join(": "));
    const position = `${Math.min(row + 1, rows.length)} of ${formatValue(rows.length)}`;
    readout.textContent = `${cells.join(" · ")} (${position}; arrow keys move, Enter opens the table)`;
  }

  plot.tabIndex = 0;
  plot.addEventListener("focus", () => plot.matches(":focus-visible") && read([0, 0]));
  plot.addEventListener("blur", () => (readout.textContent = ""));
  plot.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") {
      details.open = true;
      details.querySelector("summary").focus();
    } else if (event.key in moves && readout.textContent) {
      read(moves[event.key]);
    } else {
      return;
    }
    event.preventDefault();
  });
}
