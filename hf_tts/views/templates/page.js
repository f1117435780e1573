// Filters and displays the problems. Only `reply.body`, which the templates escaped, is inserted as HTML.
const PAGE_SIZE = 50;
const SEARCH_BATCH_SIZE = 200; // replies that are decompressed between two repaints
const OUTCOME_SYMBOLS = { right: "✓", wrong: "✗", failed: "⚠" };
const ENTITIES = { "&lt;": "<", "&gt;": ">", "&amp;": "&", "&#34;": '"', "&#39;": "'" };

const getElement = (id) => document.getElementById(id);
const methods = JSON.parse(getElement("methods").textContent);
const problems = [...document.querySelectorAll(".problem-data")].map((script) => {
  script.remove();
  return JSON.parse(script.textContent);
});
const hasSeveralTasks = new Set(problems.flatMap((problem) => problem.tasks)).size > 1;
const form = getElement("filters");
let matches = []; // each a problem and those of its replies that pass the filters
let filters = {};
let pageIndex = 0;
let latestUpdateId = 0;

function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function decompressBody(reply) {
  const bytes = new Response(Uint8Array.fromBase64(reply.body)).body;
  return new Response(bytes.pipeThrough(new DecompressionStream("deflate"))).text();
}

function normalizeText(text) {
  return text.toLowerCase().replace(/\s{2,}|[^\S ]/g, " ");
}

async function loadSearchText(reply) {
  const blocks = (await decompressBody(reply)).match(/<div class="(?:thought|answer) text.*?<\/div>/gs) ?? [];
  const text = blocks.join(" ").replace(/<[^>]*>/g, "");
  reply.searchText = normalizeText(text.replace(/&[#\w]+;/g, (entity) => ENTITIES[entity]));
}

function getMethodLetter(index) {
  return (index < 26 ? "" : getMethodLetter(Math.floor(index / 26) - 1)) + String.fromCharCode(65 + (index % 26));
}

function countCorrect(problem, method) {
  const graded = problem.replies.filter((reply) => reply.method === method && reply.outcomes[0] !== "failed");
  return [graded.filter((reply) => reply.outcomes[0] === "right").length, graded.length];
}

// Undefined if the method has no graded reply to the problem.
function isSolved(problem, method) {
  const [correctCount, totalCount] = countCorrect(problem, method);
  return totalCount ? 2 * correctCount > totalCount : undefined;
}

function filterProblems({ task, method, outcome, solvedBy, missedBy }) {
  const isSelected = (reply) =>
    (!method || reply.method === Number(method)) && (!outcome || reply.outcomes.includes(outcome));
  return problems
    .filter((problem) => !task || problem.tasks.includes(task))
    .filter((problem) => !solvedBy || isSolved(problem, Number(solvedBy)) === true)
    .filter((problem) => !missedBy || isSolved(problem, Number(missedBy)) === false)
    .map((problem) => ({ problem, replies: problem.replies.filter(isSelected) }))
    .filter(({ replies }) => replies.length || !(method || outcome));
}

function searchProblems(candidates, query) {
  return candidates.flatMap(({ problem, replies }) => {
    problem.searchText ??= normalizeText([problem.question, problem.gold, problem.metadata].join(" "));
    if (problem.searchText.includes(query)) return [{ problem, replies }];
    const matchingReplies = replies.filter((reply) => reply.searchText?.includes(query));
    return matchingReplies.length ? [{ problem, replies: matchingReplies }] : [];
  });
}

async function updateMatches() {
  const updateId = ++latestUpdateId;
  filters = Object.fromEntries(new FormData(form));
  const query = normalizeText(filters.query).trim();
  const candidates = filterProblems(filters);
  const replies = query ? candidates.flatMap((candidate) => candidate.replies) : [];
  const unloaded = replies.filter((reply) => reply.searchText === undefined);
  for (let start = 0; start < unloaded.length; start += SEARCH_BATCH_SIZE) {
    if (start === 0) showMatches(searchProblems(candidates, query)); // those that match by their question
    getElement("status").value = `Searching the replies: ${Math.floor((100 * start) / unloaded.length)}%`;
    await Promise.all(unloaded.slice(start, start + SEARCH_BATCH_SIZE).map(loadSearchText));
    await new Promise((resolve) => setTimeout(resolve));
    if (updateId !== latestUpdateId) return;
  }
  showMatches(query ? searchProblems(candidates, query) : candidates);
}

function showMatches(newMatches) {
  matches = newMatches;
  showPage(0);
}

function showPage(index) {
  pageIndex = index;
  const pageCount = Math.ceil(matches.length / PAGE_SIZE);
  const position = pageCount > 1 ? `, page ${index + 1} of ${pageCount}` : "";
  getElement("status").value = `${matches.length} of ${problems.length} problems${position}`;
  getElement("previous").disabled = index === 0;
  getElement("next").disabled = index >= pageCount - 1;
  const visibleMatches = matches.slice(index * PAGE_SIZE, (index + 1) * PAGE_SIZE);
  getElement("problems").replaceChildren(...visibleMatches.map(createProblemRow));
}

function createScore(problem, method) {
  const [correctCount, totalCount] = countCorrect(problem, method);
  const outcome = !totalCount ? "" : correctCount === totalCount ? "right" : correctCount ? "mixed" : "wrong";
  const text = totalCount > 1 ? `${correctCount}/${totalCount}` : (OUTCOME_SYMBOLS[outcome] ?? "–");
  const score = createElement("span", `score ${outcome}`, `${getMethodLetter(method)} ${text}`);
  score.title = methods[method];
  return score;
}

function createProblemRow({ problem, replies }) {
  const summary = createElement(
    "summary",
    "",
    createElement("b", "", `${hasSeveralTasks ? problem.tasks[0] : ""} ${problem.number}`),
    createElement("span", "title", problem.question.slice(0, 300)),
    createElement("span", "scores", ...methods.map((_, method) => createScore(problem, method))),
  );
  const row = createElement("details", "problem", summary);
  row.addEventListener("toggle", () => row.append(...createProblemBody(problem, replies)), { once: true });
  return row;
}

function createProblemBody(problem, selectedReplies) {
  const chosenMethods = [filters.solvedBy, filters.missedBy, filters.method].filter(Boolean).map(Number);
  const repliesByMethod = Map.groupBy(problem.replies, (reply) => reply.method);
  const cards = [...new Set(chosenMethods.length ? chosenMethods : methods.keys())]
    .filter((method) => repliesByMethod.has(method))
    .map((method) => createMethodCard(method, repliesByMethod.get(method), selectedReplies));
  return [
    createElement("div", "question text", problem.question),
    createElement("div", "summary", [`gold: ${problem.gold}`, problem.metadata].filter(Boolean).join(" · ")),
    createElement("div", "columns", ...cards),
  ];
}

function describeReply(reply) {
  return `${OUTCOME_SYMBOLS[reply.outcomes[0]]} ${reply.outcomes.join(", ")}${reply.final_answer && ": "}${reply.final_answer}`;
}

// The card opens at the first sample that passes the filters.
function createMethodCard(method, replies, selectedReplies) {
  const options = replies.map((reply) => new Option(`Sample ${reply.sample + 1} · ${describeReply(reply)}`));
  const select = createElement("select", "", ...options);
  select.ariaLabel = "Sample";
  select.hidden = replies.length === 1;
  select.selectedIndex = Math.max(0, replies.findIndex((reply) => selectedReplies.includes(reply)));
  const content = createElement("div", "");
  async function showReply() {
    const reply = replies[select.selectedIndex];
    const html = await decompressBody(reply);
    if (reply !== replies[select.selectedIndex]) return;
    content.innerHTML = html;
    content.prepend(createElement("div", `verdict ${reply.outcomes[0]}`, describeReply(reply)));
  }
  select.addEventListener("change", showReply);
  showReply();
  const labelParts = methodLabels[method].split(/(?<=\()/);
  const heading = createElement("div", "method", ...labelParts.flatMap((part) => [part, createElement("wbr", "")]));
  return createElement("section", "", heading, select, content);
}

const methodLabels = methods.map((name, index) => `${getMethodLetter(index)}: ${name}`);
getElement("method-key").textContent = methodLabels.join(" · ");
for (const name of ["method", "solvedBy", "missedBy"]) {
  form.elements[name].append(new Option("any", ""), ...methodLabels.map((label, index) => new Option(label, index)));
}
getElement("previous").addEventListener("click", () => showPage(pageIndex - 1));
getElement("next").addEventListener("click", () => showPage(pageIndex + 1));
form.addEventListener("input", updateMatches);
form.addEventListener("reset", () => setTimeout(updateMatches));
form.addEventListener("submit", (event) => event.preventDefault());
updateMatches();
