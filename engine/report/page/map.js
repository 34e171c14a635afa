// The cell map's controls: the view, its zoom, the colouring, and which groups are shown.

const mapElement = document.getElementById("map");
if (mapElement) setUpMap(mapElement, page.map);

function setUpMap(element, map) {
  const [minZoom, maxZoom, zoomStep] = [1, 40, 1.6];
  const minFramedFraction = 0.1;
  const plot = element.querySelector(".plot");
  const colourList = element.querySelector("#colour-by");
  const labelBox = element.querySelector("#map-labels");
  const boxes = [...element.querySelectorAll(".key input")].sort((one, other) => one.value - other.value);
  const getView = () => element.querySelector("[name=view]:checked").value;
  const getColouring = () => map.colourings[colourList.value];
  const [populations, statuses, samples] = map.colourings;
  const getLevel = (colouring, cell) => colouring.codes[colouring.per_sample ? map.samples[cell] : cell];
  const getLevelName = (colouring, cell) => colouring.levels[getLevel(colouring, cell)];
  // By view: the axis `ranges` in 2-D, and the `camera` and `zoom` in 3-D.
  let viewStates = {};
  const getViewState = () => (viewStates[getView()] ??= {});
  let showsHiddenCells = false;
  // Given the same arrays, Plotly moves only the labels, and does not draw the cells again.
  let cached = {};

  // Marker values come as one byte a cell, from `low` to `high`.
  function decodeMarkerValues({ bytes, low, high }) {
    return Array.from(atob(bytes), (byte) => low + (byte.charCodeAt(0) / 255) * (high - low));
  }

  function buildHoverText(colouring, values, cell) {
    const described = new Set([statuses, samples, colouring]);
    described.delete(populations);
    const lines = [...described].map((one) => `${one.label}: ${one.levels ? getLevelName(one, cell) : values[cell].toFixed(1)}`);
    return [`<b>${getLevelName(populations, cell)}</b>`, ...lines].join("<br>");
  }

  // The figure has a trace for each group, but one trace of all the cells draws much faster.
  function buildCellTrace(style, points, cells) {
    const colouring = getColouring();
    const values = colouring.levels ? null : decodeMarkerValues(colouring);
    const color = cells.map((cell) => values?.[cell] ?? colouring.colours[getLevel(colouring, cell)]);
    const colorbar = { ...map.colour_bar, title: { text: colouring.label, side: "right" } };
    const scale = values && { colorscale: "Viridis", cmin: 0, cmax: colouring.top, colorbar };
    return {
      ...style,
      ...getCoordinateArrays(points, cells, style.type),
      marker: { ...style.marker, color, ...scale },
      text: cells.map((cell) => buildHoverText(colouring, values, cell)),
      hovertemplate: "%{text}<extra></extra>",
    };
  }

  function getCoordinateArrays(points, cells, type) {
    return Object.fromEntries([...(type === "scatter" ? "xy" : "xyz")].map((axis, index) => [axis, cells.map((cell) => points[cell][index])]));
  }

  // On the screen and in print, the list beside the map is the populations' legend.
  function listLegendLevels(cells, medium) {
    const colouring = getColouring();
    if (!colouring.levels || (colouring === populations && medium !== "image")) return [];
    const levels = [...new Set(cells.map((cell) => getLevel(colouring, cell)))].sort((one, other) => one - other);
    if (colouring === populations) return levels.reverse();
    return levels.length <= map.legend_limit ? levels : [];
  }

  // Reserves margins for the legend, so that the frame's size in pixels is known before Plotly draws.
  function planLayout(width, medium, legendNames, hasAxes) {
    const height = { screen: Math.round(Math.max(380, Math.min(innerHeight - 130, 1.5 * width, 700))), image: 700, print: 620 }[medium];
    const margin = { l: hasAxes ? 26 : 0, r: 4, t: 4, b: hasAxes ? 26 : 0, autoexpand: false };
    const title = { text: getColouring().label, side: "top" };
    const legend = { title, itemclick: false, itemdoubleclick: false, traceorder: "normal", maxheight: 1, xanchor: "left", yanchor: "top" };
    const { entryWidth, wrappedHeight } = measureLegend([...legendNames, title.text], width - 40);
    let extraHeight = 0;
    if (!getColouring().levels) {
      margin.r = 70;
    } else if (legendNames.length && (width - entryWidth < 480 || LEGEND_ROW_HEIGHT * legendNames.length + 50 > height)) {
      extraHeight = wrappedHeight + 40;
      Object.assign(legend, { orientation: "h", x: 0, y: -32 / (height - margin.t - margin.b) });
    } else if (legendNames.length) {
      margin.r = Math.ceil(entryWidth) + 20;
      Object.assign(legend, { x: 1.01, y: 1 });
    }
    const frame = { width: width - margin.l - margin.r, height: height - margin.t - margin.b };
    margin.b += extraHeight;
    return { frame, layout: { width, height: height + extraHeight, margin, legend, showlegend: legendNames.length > 0 } };
  }

  // Moves each shown group's label to a cell in the frame. `points` are data coordinates, and `pixels` theirs.
  function positionLabels(labels, points, pixels, cells, frame) {
    const isInFrame = (cell) => [frame.width, frame.height].every((size, axis) => pixels[cell][axis] >= 0 && pixels[cell][axis] <= size);
    const [members, framedCount] = [boxes.map(() => []), cells.filter(isInFrame).length];
    for (const cell of cells) members[populations.codes[cell]].push(cell);
    const anchored = labels.flatMap((label) => {
      const framed = members[label.name].filter(isInFrame);
      // A few outliers of a cloud that lies outside the frame would put its name on another cloud.
      if (!framed.length || framed.length < minFramedFraction * Math.min(members[label.name].length, framedCount)) return [];
      const cell = findAnchor(framed, pixels);
      const width = measureLabels([label.text], label.font.size, label.text.startsWith("<b>") ? "bold" : "normal") + 8;
      return { label, point: points[cell], anchor: pixels[cell], width };
    });
    return placeLabels(anchored, cells.map((cell) => pixels[cell]), frame).flatMap((box, index) => {
      const { label, point: [x, y, z], anchor } = anchored[index];
      return box ? { ...label, visible: true, x, y, z, ax: box.x - anchor[0], ay: box.y - anchor[1] } : [];
    });
  }

  function apply2dState(layout, frame) {
    const { ranges = [layout.xaxis.range, layout.yaxis.range] } = getViewState();
    [layout.xaxis.range, layout.yaxis.range] = structuredClone(ranges);
    if (isTouchScreen && getViewState().ranges) layout.dragmode = "pan";
    const [[left, right], [bottom, top]] = ranges;
    return ([x, y]) => [(frame.width * (x - left)) / (right - left), (frame.height * (top - y)) / (top - bottom)];
  }

  // An image or a print has the screen's angle, but shows the whole box, so that no cell is cropped.
  function apply3dState({ scene }, frame, medium) {
    const { camera = scene.camera, zoom = 1 } = getViewState();
    const eye = Object.fromEntries([..."xyz"].map((axis) => [axis, camera.eye[axis] - camera.center[axis]]));
    if (medium !== "screen") scene.camera = { ...scene.camera, eye, up: camera.up };
    scene.aspectratio = fitAspectRatio(scene, frame, medium === "screen" ? zoom : 1);
    if (medium === "screen") scene.camera = { ...scene.camera, ...structuredClone(camera) };
    return createProjection(scene, frame);
  }

  function fit({ data, layout }, width, medium) {
    const allCells = [...populations.codes.keys()];
    const isShown = (cell) => boxes[populations.codes[cell]].checked;
    const cells = allCells.filter(isShown);
    const [levels, colouring] = [listLegendLevels(cells, medium), getColouring()];
    const { frame, layout: sizes } = planLayout(width, medium, levels.map((level) => colouring.levels[level]), !layout.scene);
    Object.assign(layout, sizes);
    const labels = labelBox.checked ? (layout.scene ?? layout).annotations.filter((label) => label.name) : [];
    (layout.scene ?? layout).annotations = (layout.scene ?? layout).annotations.filter((label) => !label.name);

    let points = data.flatMap(({ x, y, z }) => x.map((_, index) => [x[index], y[index], z?.[index]]));
    const pixels = points.map(layout.scene ? apply3dState(layout, frame, medium) : apply2dState(layout, frame));
    const style = { type: data[0].type, mode: "markers", showlegend: false, marker: { ...data[0].marker } };
    if (frame.width < 500) style.marker.size *= 0.7;
    if (layout.scene && medium !== "screen") {
      // WebGL gives only a bitmap, and none in print, so the projected cells are drawn as vectors.
      Object.assign(layout, flattenScene(layout.scene, frame));
      delete layout.scene;
      Object.assign(style, { type: "scatter", marker: { size: 3.5 } });
      cells.sort((one, other) => pixels[one][2] - pixels[other][2]);
      points = pixels.map((pixel) => pixel.slice(0, 2));
    } else if (layout.scene) {
      // In 3-D a dot is dozens of triangles and a square is two. At this size they look alike on a screen.
      Object.assign(style.marker, { symbol: "square", size: 0.8 * style.marker.size });
      layout.uirevision = getView();
    }
    (layout.scene ?? layout).annotations.push(...positionLabels(labels, points, pixels, cells, frame));

    const hiddenCells = showsHiddenCells ? allCells.filter((cell) => !isShown(cell)) : [];
    const background = { ...style, ...getCoordinateArrays(points, hiddenCells, style.type), hoverinfo: "skip" };
    background.marker = { ...style.marker, color: map.hidden_colour };
    const emptyTrace = { type: style.type, mode: "markers", x: [null], y: [null], z: [null] };
    const legendTraces = levels.map((level) => ({ ...emptyTrace, name: colouring.levels[level], marker: { color: colouring.colours[level] } }));
    const key = JSON.stringify([medium, getView(), colourList.value, showsHiddenCells, style, boxes.map((box) => box.checked)]);
    if (medium !== "screen" || key !== cached.key) {
      cached = { key, traces: [...(showsHiddenCells ? [background] : []), buildCellTrace(style, points, cells), ...legendTraces] };
    }
    return { data: cached.traces, layout };
  }

  // The labels are placed again after each drag, from the state that Plotly reports.
  function handleRelayout(change) {
    const state = getViewState();
    if (change["scene.camera"]) {
      const { eye, center, up } = change["scene.camera"];
      state.camera = { eye, center, up };
    } else if (Object.keys(change).some((key) => /^[xy]axis\./.test(key))) {
      state.ranges = change["xaxis.autorange"] ? undefined : structuredClone([plot.layout.xaxis.range, plot.layout.yaxis.range]);
    } else {
      return;
    }
    scheduleDraw();
  }

  // Zooms by `factor` about `focus`, a position in the frame from [0, 0] (bottom left) to [1, 1].
  function zoomBy(factor, focus = [0.5, 0.5]) {
    const [state, { xaxis, yaxis }] = [getViewState(), map.views[getView()].layout];
    const clampZoom = (zoom) => Math.max(minZoom, Math.min(zoom, maxZoom));
    if (!xaxis) {
      state.zoom = clampZoom((state.zoom ?? 1) * factor);
    } else {
      const [min, max] = xaxis.range;
      state.ranges = (state.ranges ?? [xaxis.range, yaxis.range]).map(([low, high], axis) => {
        const span = (max - min) / clampZoom((factor * (max - min)) / (high - low));
        const start = Math.max(min, Math.min(low + focus[axis] * (high - low - span), max - span));
        return [start, start + span];
      });
    }
    scheduleDraw();
  }

  // The wheel scrolls the page, and zooms with Ctrl, which a touchpad's pinch also sends.
  function handleWheel(event) {
    event.stopPropagation(); // A WebGL scene cancels every wheel event that reaches it.
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, bottom, width, height } = (plot.querySelector(".nsewdrag") ?? plot).getBoundingClientRect();
    const steps = Math.max(-1, Math.min(-event.deltaY / 100, 1));
    zoomBy(zoomStep ** steps, [(event.clientX - left) / width, (bottom - event.clientY) / height]);
  }

  let drawTimer;
  function scheduleDraw() {
    element.setAttribute("aria-busy", "true");
    clearTimeout(drawTimer);
    drawTimer = setTimeout(draw, 40);
  }

  // Remote desktops often have no WebGL, and the 2-D view needs none.
  function switchTo2d() {
    for (const choice of element.querySelectorAll("[name=view]")) {
      choice.checked = choice.value === "umap_2d";
      choice.disabled = !choice.checked;
    }
    element.querySelector("#no-webgl").hidden = false;
    Plotly.purge(plot);
    return draw();
  }

  function afterDraw() {
    if (plot.querySelector(".no-webgl")) return switchTo2d();
    const colouring = getColouring();
    element.querySelector("#many-levels").hidden = colouring === populations || !colouring.levels || plot.layout.showlegend;
    element.classList.toggle("recoloured", colouring !== populations);
    plot.removeAllListeners("plotly_relayout");
    plot.on("plotly_relayout", handleRelayout);
  }

  function showGroups(isVisible, withHiddenCells = false) {
    boxes.forEach((box) => (box.checked = isVisible(box)));
    showsHiddenCells = withHiddenCells;
    draw();
  }

  function resetView() {
    viewStates = {};
    Plotly.purge(plot); // A live camera can ignore the position that it is given.
  }

  const draw = mountFigure(element, () => ({ ...assembleFigure(map.views[getView()]), table: map.table }), { fit, afterDraw });
  for (const control of element.querySelectorAll(":scope > .controls, .key")) control.addEventListener("change", draw);
  plot.addEventListener("wheel", handleWheel, { capture: true, passive: false });
  element.querySelector("#zoom-in").addEventListener("click", () => zoomBy(zoomStep));
  element.querySelector("#zoom-out").addEventListener("click", () => zoomBy(1 / zoomStep));
  element.querySelector("#show-all").addEventListener("click", () => showGroups(() => true));
  element.querySelector("#reset-view").addEventListener("click", () => {
    resetView();
    draw();
  });
  for (const row of element.querySelectorAll(".key li")) {
    row.querySelector("button").addEventListener("click", () => showGroups((box) => row.contains(box)));
  }
  for (const link of document.querySelectorAll("[data-show-on-map]")) {
    link.addEventListener("click", () => {
      colourList.selectedIndex = 0;
      resetView();
      showGroups((box) => box.dataset.group === link.dataset.showOnMap, true);
    });
  }
}
