// Draws each figure when it nears the screen, saves it as an image, and prints it.

const page = JSON.parse(document.getElementById("data").textContent);
// Plotly's own default draws WebGL at twice the size on every screen, which is slow without a graphics card.
const plotGlPixelRatio = Math.min(Math.max(devicePixelRatio, 1), 2);
const config = { displayModeBar: false, showTips: false, scrollZoom: false, plotGlPixelRatio };
const isTouchScreen = matchMedia("(pointer: coarse)").matches;
// In CSS pixels, what fits under a heading on both A4 and Letter paper.
const PRINT_HEIGHT = 860;

function mergeDeep(base, changes) {
  const result = { ...base };
  for (const [key, value] of Object.entries(changes)) {
    result[key] = value?.constructor === Object ? mergeDeep(base?.[key], value) : value;
  }
  return result;
}

// Plotly writes into the layout that it is given, so it gets a copy.
function assembleFigure(figure, variantName) {
  const variant = figure.variants[variantName] ?? Object.values(figure.variants)[0] ?? { traces: {}, layout: {} };
  return {
    data: figure.data.map((trace) => ({ ...trace, ...figure.shared, ...variant.traces })),
    layout: structuredClone({ ...mergeDeep(figure.layout, variant.layout), template: page.style }),
    table: figure.table,
    tableColumns: figure.table_columns,
  };
}

function findHeading(element) {
  const headings = [...document.querySelectorAll("h1, h2, h3")];
  return headings.findLast((heading) => heading.compareDocumentPosition(element) & Node.DOCUMENT_POSITION_FOLLOWING).textContent.trim();
}

// Copies the column names of a tall plot into a sticky strip, so that they stay in view.
function pinColumnNames(plot) {
  const viewport = plot.parentElement;
  viewport.querySelector(".column-names")?.remove();
  if (plot.layout.xaxis?.side !== "top" || plot.layout.height < 500) return;
  const svg = plot.querySelector(".main-svg").cloneNode();
  const height = plot.querySelector(".nsewdrag").getAttribute("y");
  svg.removeAttribute("class");
  svg.setAttribute("height", height);
  for (const layer of plot.querySelectorAll(".xaxislayer-above, .g-xtitle")) svg.append(layer.cloneNode(true));
  const strip = createElement("div", { className: "column-names", ariaHidden: "true" }, svg);
  Object.assign(strip.style, { height: `${height}px`, width: plot.style.width });
  plot.style.marginTop = `-${height}px`;
  viewport.classList.add("with-header");
  viewport.prepend(strip);
}

// Browsers print right after `beforeprint`, which works because Plotly draws SVG plots synchronously.
function addPrintedCopy(viewport, figures, width) {
  const copy = createElement("div", { className: "printed" });
  viewport.after(copy);
  for (const { data, layout } of figures) {
    const plot = copy.appendChild(createElement("div"));
    // A PDF has a transparency group for each translucent marker, which takes many times as long to write.
    const traces = data.map((trace) => (trace.marker?.opacity ? { ...trace, marker: { ...trace.marker, opacity: 1 } } : trace));
    Plotly.newPlot(plot, traces, layout, { staticPlot: true });
    plot.style.zoom = Math.min(1, width / layout.width, PRINT_HEIGHT / layout.height);
  }
}

// The class gives the page the paper's width, which each figure's own listener then measures.
addEventListener("beforeprint", () => document.documentElement.classList.add("printing"));
addEventListener("afterprint", () => {
  document.documentElement.classList.remove("printing");
  document.querySelectorAll(".printed").forEach((copy) => copy.remove());
});

// `build` returns the figure as the controls now stand. `fit` takes that figure, a width and a medium
// ("screen", "image" or "print"), and returns it with a size. Returns the function that draws it again.
function mountFigure(element, build, { fit = fitFigure, afterDraw } = {}) {
  const plot = element.querySelector(".plot");
  // Firefox would make a scroll container a tab stop of its own.
  const viewport = createElement("div", { className: "viewport", tabIndex: -1 });
  plot.replaceWith(viewport);
  viewport.append(plot);
  const name = element.dataset.figure ?? element.id;
  let [isNearScreen, isStale, fittedWidth, table] = [false, true, null, null];
  const getTable = () => (table ??= tabulateFigure(build()));
  const values = addValueTable(element, name, getTable);
  addKeyboardReader(plot, values.details, getTable);
  plot.setAttribute("role", "application");
  plot.setAttribute("aria-label", `Plot: ${findHeading(element)}`);

  // A figure off the screen only takes its size, so that drawing it later moves nothing.
  async function draw() {
    fittedWidth = viewport.clientWidth;
    const { data, layout } = fit(build(), fittedWidth, "screen");
    Object.assign(plot.style, { width: `${layout.width}px`, height: `${layout.height}px` });
    viewport.classList.toggle("overflowing", layout.width > fittedWidth);
    isStale = !isNearScreen;
    element.setAttribute("aria-busy", "true");
    if (isStale) return;
    // A drag on a touch screen must scroll the page.
    await Plotly.react(plot, data, isTouchScreen ? { dragmode: false, ...layout } : layout, config);
    plot.style.marginTop = "";
    pinColumnNames(plot);
    await afterDraw?.(plot);
    element.setAttribute("aria-busy", String(isStale));
  }

  for (const button of element.querySelectorAll("[data-save]")) {
    button.addEventListener("click", async () => {
      const [format, figure] = [button.dataset.save, build()];
      const fitted = fit(figure, figure.layout.width ?? DESIGN_WIDTH, "image");
      // One of several alike figures is told apart only by the heading above it.
      const title = element.parentElement.querySelector(":scope > h3")?.firstChild.textContent.trim();
      const { data, layout } = title ? addTitle(fitted, title) : fitted;
      const size = { width: layout.width, height: layout.height, scale: format === "png" ? 3 : 1 };
      download(await Plotly.toImage({ data, layout }, { format, ...size }), `${name}.${format}`);
    });
  }
  addEventListener("beforeprint", () => {
    const width = viewport.clientWidth;
    if (!width || element.querySelector(".printed")) return;
    addPrintedCopy(viewport, fit === fitFigure ? paginateFigure(build(), width, PRINT_HEIGHT) : [fit(build(), width, "print")], width);
  });
  const handleIntersection = (entries) => {
    isNearScreen = entries.at(-1).isIntersecting;
    if (isNearScreen && isStale) draw();
  };
  new IntersectionObserver(handleIntersection, { rootMargin: "100px" }).observe(element);
  // In the next frame, since drawing changes the size of the observed element.
  const handleResize = () => viewport.clientWidth && viewport.clientWidth !== fittedWidth && draw();
  new ResizeObserver(() => requestAnimationFrame(handleResize)).observe(viewport);
  queueMicrotask(handleResize);
  return () => {
    table = null;
    values.render();
    return draw();
  };
}

// Figures that share a `data-variant-from` ancestor follow its list.
function mountStoredFigure(element, options) {
  const list = (element.closest("[data-variant-from]") ?? element).querySelector("select");
  const draw = mountFigure(element, () => assembleFigure(page.figures[element.dataset.figure], list?.value), options);
  list?.addEventListener("change", draw);
}

// Links and the focus must land below the sticky bars, and table headers stick there, whatever their height.
function trackStickyBars() {
  for (const [selector, property] of Object.entries({ nav: "--nav-height", ".sheet": "--sheet-height" })) {
    const bar = document.querySelector(selector);
    if (!bar) continue;
    const update = () => {
      const height = getComputedStyle(bar).position === "sticky" ? bar.offsetHeight : 0;
      document.documentElement.style.setProperty(property, `${height}px`);
    };
    update();
    new ResizeObserver(update).observe(bar);
  }
}

// A table scrolls sideways only if it must, since a scroll container would also capture its sticky header.
function wrapTables() {
  for (const table of document.querySelectorAll("main table")) {
    if (table.closest(".scroll, .values")) continue;
    const viewport = createElement("div", { className: "viewport with-header" });
    table.replaceWith(viewport);
    viewport.append(table);
    const update = () => viewport.classList.toggle("overflowing", table.offsetWidth > viewport.clientWidth + 1);
    new ResizeObserver(() => requestAnimationFrame(update)).observe(viewport);
  }
}

function setUpPage() {
  trackStickyBars();
  wrapTables();
  // A page's own script may have mounted some already.
  for (const element of document.querySelectorAll("[data-figure]:not(:has(.viewport))")) mountStoredFigure(element);
}
