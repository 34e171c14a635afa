// Naming, merging and dismissing clusters, and giving the names to `dgcytof promote`.

const nameInputs = [...document.querySelectorAll("input[data-cluster]")];
if (nameInputs.length) setUpNames(nameInputs, page.naming);

function setUpNames(inputs, { run, populations: modelPopulations, reserved }) {
  // The populations that `dgcytof cluster` made are themselves to be named, so no cluster can add to one.
  const populations = modelPopulations.filter((name) => !inputs.some((input) => input.dataset.cluster === name));
  const [saveButton, copyButton, command] = ["save-names", "copy-command", "promote-command"].map((id) => document.getElementById(id));
  const normalizeName = (name) => name.normalize("NFC").trim().replace(/\s+/g, " ");
  const isSameName = (one, other) => normalizeName(one).toLowerCase() === normalizeName(other).toLowerCase();
  const isReserved = (name) => new RegExp(`^(${reserved})$`, "i").test(normalizeName(name));
  const findPopulation = (name) => populations.find((one) => one === normalizeName(name)) ?? populations.find((one) => isSameName(one, name));
  const findControl = (input, selector) => input.closest(".naming").querySelector(selector);
  // The name that Dismiss removed from each input, for Undo.
  const dismissedNames = new Map();

  function describeName(input) {
    if (!normalizeName(input.value)) return ["dismissed", "Dismissed, until it has a name."];
    if (findPopulation(input.value)) return ["named", `Adds to the population ${findPopulation(input.value)}.`];
    if (isReserved(input.value)) return ["refused", "dgcytof uses this name itself. Choose another."];
    const others = inputs.filter((other) => other !== input && isSameName(other.value, input.value));
    const merge = others.map((other) => other.dataset.cluster).join(", ");
    return ["named", merge ? `A new population, merged with ${merge}.` : "A new population."];
  }

  function update() {
    const kinds = inputs.map((input) => {
      const [kind, message] = describeName(input);
      Object.assign(findControl(input, "output"), { className: kind, textContent: message });
      const canUndo = Boolean(dismissedNames.get(input));
      Object.assign(findControl(input, "button"), { textContent: canUndo ? "Undo" : "Dismiss", disabled: !canUndo && !input.value });
      return kind;
    });
    const named = inputs.filter((_, index) => kinds[index] === "named");
    const choices = new Set([...named.map((input) => normalizeName(input.value)), ...populations]);
    document.getElementById("names").replaceChildren(...[...choices].map((name) => new Option("", name)));
    document.getElementById("named-count").textContent = `${named.length} of ${inputs.length} named`;
    saveButton.disabled = kinds.includes("refused");
    copyButton.disabled = saveButton.disabled || !named.length;
    copyButton.textContent = "Copy command";
    command.parentElement.hidden = copyButton.disabled;
    command.textContent = formatPromoteCommand(location, run, named.map((input) => [input.dataset.cluster, normalizeName(input.value)]));
  }

  // Typed names outlive a reload, where the browser lets a local file store anything.
  function withStorage(action) {
    try {
      action(localStorage);
    } catch (error) {
      if (!(error instanceof DOMException)) throw error;
    }
  }

  // Each cluster has a key of its own, so that a tab writes only what was changed in it.
  const getStorageKey = (input) => `${run} ${input.dataset.cluster}`;

  function storeName(input, dismissedName = "") {
    dismissedNames.set(input, dismissedName);
    withStorage((storage) => storage.setItem(getStorageKey(input), JSON.stringify([input.value, dismissedName])));
    update();
  }

  function loadNames() {
    withStorage((storage) => {
      for (const input of inputs) {
        const [name, dismissedName] = JSON.parse(storage.getItem(getStorageKey(input))) ?? [input.value, ""];
        if (input.value !== name) input.value = name;
        dismissedNames.set(input, dismissedName);
      }
    });
    update();
  }

  for (const input of inputs) {
    input.addEventListener("input", () => storeName(input));
    findControl(input, "button").addEventListener("click", () => {
      const name = input.value;
      input.value = dismissedNames.get(input) ?? "";
      storeName(input, name);
    });
  }
  saveButton.addEventListener("click", () => {
    downloadCsv([["cluster", "name", "run"], ...inputs.map((input) => [input.dataset.cluster, normalizeName(input.value), run])], "names.csv");
  });
  // Unlike navigator.clipboard, this needs no permission, and works in a page that is served over HTTP.
  copyButton.addEventListener("click", () => {
    getSelection().selectAllChildren(command);
    if (document.execCommand("copy")) copyButton.textContent = "Copied";
  });
  addEventListener("storage", loadNames);
  loadNames();
}
