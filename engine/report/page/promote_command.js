// The `dgcytof promote` command for the typed names. The file holds no path, so it uses the page's address.

// Double quotes mean the same in every shell, as long as the text has none of their special characters.
function quoteShellArgument(text, isWindows) {
  if (/^[\w./:=+-]+$/.test(text)) return text;
  if (!(isWindows ? /["$`%!\u201c-\u201e]|\\$/ : /["$`!\\]/).test(text)) return `"${text}"`;
  return `'${isWindows ? text.replace(/['\u2018-\u201b]/g, "$&$&") : text.replaceAll("'", "'\\''")}'`; // PowerShell, or POSIX.
}

// The 32-bit FNV-1a hash, as six hexadecimal digits.
function hashText(text) {
  const hash = [...text].reduce((state, character) => Math.imul(state ^ character.codePointAt(0), 0x01000193), 0x811c9dc5);
  return (hash >>> 8).toString(16).padStart(6, "0");
}

// Returns the directory of a local page. For a served one, the command is run in the results directory.
function findResultsDirectory({ protocol, host, pathname }) {
  if (protocol !== "file:") return ".";
  const directory = pathname.slice(0, pathname.lastIndexOf("/")).replace(/(%[\da-f]{2})+/gi, (escaped) => {
    return new TextDecoder().decode(Uint8Array.from(escaped.slice(1).split("%"), (digits) => parseInt(digits, 16)));
  });
  return host ? `//${host}${directory}` : directory.replace(/^\/(?=[a-z]:)/i, "");
}

// The model goes beside the results, in a file that differs with the names, so that none is in the way.
function formatPromoteCommand(address, run, names) {
  const directory = findResultsDirectory(address);
  const isWindows = directory === "." ? navigator.userAgent.includes("Windows") : /^([a-z]:|\/\/)/i.test(directory);
  const pairs = [...names, ["run", run]].map((pair) => pair.join("="));
  const parent = directory === "." ? "../" : directory.slice(0, directory.lastIndexOf("/") + 1);
  const words = [directory, ...pairs.flatMap((pair) => ["--names", pair]), "--out", `${parent}model_${hashText(pairs.join())}`];
  return ["dgcytof promote", ...words.map((word) => quoteShellArgument(word, isWindows))].join(" ");
}
