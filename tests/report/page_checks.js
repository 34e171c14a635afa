// Measurements of a page as it is rendered, for any browser. They use only the DOM.

window.checks = {
  async waitUntilDrawn(figure) {
    const deadline = performance.now() + 100_000;
    for (;;) {
      figure.scrollIntoView();
      await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve, 10)));
      if (figure.getAttribute("aria-busy") === "false") return;
      if (performance.now() > deadline) throw new Error(`${figure.dataset.figure ?? figure.id} was not drawn.`);
    }
  },

  isInside(inner, outer) {
    const tolerance = 3;
    return ["left", "top"].every((side) => inner[side] >= outer[side] - tolerance) && ["right", "bottom"].every((side) => inner[side] <= outer[side] + tolerance);
  },

  // Returns a sentence for each fault of the figure: unreadable, cut off, or without values.
  async findFigureFaults(figure) {
    await this.waitUntilDrawn(figure);
    const plot = figure.querySelector(".plot");
    const frame = plot.getBoundingClientRect();
    const faults = [];
    for (const area of plot.querySelectorAll(".nsewdrag")) {
      const [width, height] = ["width", "height"].map((name) => Number(area.getAttribute(name)));
      if (width < 110 || height < 60) faults.push(`has a panel of ${width} x ${height} px`);
    }
    for (const text of plot.querySelectorAll("text")) {
      const box = text.getBoundingClientRect();
      if (box.width && !this.isInside(box, frame)) faults.push(`cuts off "${text.textContent}"`);
    }
    const panels = [...plot.querySelectorAll(".nsewdrag")].map((area) => area.getBoundingClientRect());
    for (const tick of plot.querySelectorAll("[class^=y][class$=tick] text")) {
      const { left, top, height } = tick.getBoundingClientRect();
      const point = { left: left + 4, right: left + 4, top: top + height / 2, bottom: top + height / 2 };
      if (panels.some((panel) => this.isInside(point, panel) && point.left < panel.right - 3 && point.left > panel.left)) faults.push(`has "${tick.textContent}" over a panel`);
    }
    if ([...plot.querySelectorAll(".scrollbar")].some((bar) => bar.getAttribute("height") > 0)) faults.push("has a legend that scrolls");
    const viewport = plot.parentElement;
    if (frame.width > viewport.clientWidth + 1 && getComputedStyle(viewport).overflowX !== "auto") faults.push("is clipped");
    if (plot.tabIndex !== 0) faults.push("takes no focus");
    const details = figure.querySelector("details");
    await new Promise((resolve) => {
      details.addEventListener("toggle", resolve, { once: true });
      details.open = true;
    });
    const cells = [...details.querySelectorAll("td")].map((cell) => cell.textContent);
    if (!cells.some((cell) => /\d/.test(cell))) faults.push("has no values");
    if (cells.some((cell) => /undefined|NaN|\[object/.test(cell))) faults.push("has invalid values");
    details.open = false;
    return faults.map((fault) => `${figure.dataset.figure ?? figure.id} ${fault}`);
  },

  async findPageFaults() {
    const figures = [...document.querySelectorAll("figure")];
    const faults = figures.length ? [] : ["the page has no figure"];
    for (const figure of figures) faults.push(...(await this.findFigureFaults(figure)));
    const { scrollWidth, clientWidth } = document.documentElement;
    return scrollWidth > clientWidth ? [...faults, `the page is ${scrollWidth} px wide`] : faults;
  },

  // Returns each label of the map: its box, and the end of its line, in pixels of the window.
  async measureMapLabels() {
    await this.waitUntilDrawn(document.getElementById("map"));
    const plot = document.querySelector("#map .plot");
    const frame = plot.getBoundingClientRect();
    return [...plot.querySelectorAll(".infolayer g:has(> .annotation-arrow-g)")].map((label) => {
      const box = label.querySelector("rect").getBoundingClientRect();
      const [x, y] = label.querySelector(".annotation-arrow-g path").getAttribute("d").split("L")[1].split(",").map(Number);
      const { left, top, right, bottom } = box;
      return { name: label.textContent, box: [left, top, right, bottom], tip: [frame.left + x, frame.top + y], is_inside: this.isInside(box, frame) };
    });
  },

  isUncovered(element) {
    const { left, top, height } = element.getBoundingClientRect();
    return [top + 2, top + height - 2].every((y) => element.contains(document.elementFromPoint(left + 4, y)));
  },
};
