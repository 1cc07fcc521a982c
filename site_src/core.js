// Data loading and DOM helpers. Strings are inserted only as text nodes, so names cannot inject HTML.
const siteRoot = new URL("..", /** @type {HTMLScriptElement} */ (document.currentScript).src);
const dataResolvers = new Map();
const dataRequests = new Map();

/** JSONP-style callback: every data script calls it with its payload. */
const receive = (data) => dataResolvers.get(/** @type {HTMLScriptElement} */ (document.currentScript).src)(data);

const getDataUrl = (slug) => new URL(`${slug}/data/`, siteRoot);

/** @type {(name: string, baseUrl?: string | URL) => Promise<any>} */
function loadData(name, baseUrl = new URL("data/", location.href)) {
  const src = new URL(`${name}.js`, baseUrl).href;
  if (!dataRequests.has(src)) {
    dataRequests.set(src, new Promise((resolve, reject) => {
      dataResolvers.set(src, resolve);
      const onerror = () => {
        dataRequests.delete(src); // so that a retry sends a new request
        reject(new Error(`The file ${name}.js could not be loaded.`));
      };
      document.head.append(h("script", { src, onerror }));
    }));
  }
  return dataRequests.get(src);
}

/** @type {<Row>(columns: Columns<Row>, index: number) => Row} */
const getRow = (columns, index) =>
  /** @type {any} */ (Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, column[index]])));

/** @type {<Row>(columns: Columns<Row>) => (Row & {index: number})[]} */
function getRows(columns) {
  const entries = Object.entries(columns);
  return entries[0][1].map((_, index) => {
    const row = { index };
    for (const [name, column] of entries) row[name] = column[index];
    return row;
  });
}

/** Hyperscript: creates an element from a "tag.class" selector. @type {(selector: string, properties?: Record<string, any>, ...children: Child[]) => any} */
function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("on")) element[key] = value;
    else if (value !== undefined) element.setAttribute(key, value);
  }
  return setChildren(element, children);
}

/** @type {(selector: string) => HTMLElement} */
const queryElement = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

function setChildren(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return parent;
}

function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.0005) return "under 0.1%";
  if (fraction < 1 && fraction >= 0.9995) return "over 99.9%";
  return `${(100 * fraction).toFixed(1)}%`;
}

const compareValues = (a, b) => Number(a > b) - Number(a < b);
const formatNumber = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const formatCount = (count, singular, plural = `${singular}s`) => `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

/** Clamps a probability, so that a saturated float never prints as 0% or 100%. @type {(study: Study, value: number) => string} */
const formatScore = (study, value) =>
  (study.hasClasses ? formatPercent(Math.min(Math.max(value, 1e-9), 1 - 1e-9)) : formatNumber(value, 4));

/** @type {(study: Study, image: Prediction) => Child} */
const renderPrediction = (study, image) => study.targets > 0 && [
  `${study.names[image.answer]} ${formatScore(study, image.score)} `,
  isMisclassified(study, image) && h("span.mistake", {}, `labelled ${study.names[image.label]}`),
  formatError(image),
];

/** @type {(study: Study, image: Prediction) => Child} */
const renderPredictionSentence = (study, image) => [
  study.targets > 0 && (study.hasClasses
    ? `The network predicts ${study.names[image.answer]} (${formatScore(study, image.score)}). `
    : `The network predicts ${formatScore(study, image.score)} for ${study.names[image.answer]}. `),
  isMisclassified(study, image) ? h("span.mistake", {}, `The label is ${study.names[image.label]}.`)
    : image.label >= 0 && `The label is ${study.names[image.label]}.`,
  formatError(image),
];

/** @type {(image: Prediction) => Child} */
const formatError = ({ truth, error }) => typeof error === "number"
  && `(true ${truth?.map((value) => formatNumber(value, 4)).join(", ")}; error ${formatNumber(error)})`;

/** @type {(study: Study, image: {label: number}) => boolean} */
const isScored = (study, { label }) => study.hasClasses && label >= 0 && label < study.targets;
/** @type {(study: Study, image: {answer: number, label: number}) => boolean} */
const isMisclassified = (study, image) => isScored(study, image) && image.label !== image.answer;

const renderSection = (title, hint, ...content) => h("section", {}, h("h3", {}, title), h("p.hint", {}, hint), content);

/** @param {{label: Child, share: number, figure: Child}} bar */
const renderBar = ({ label, share, figure }) =>
  h("li", { style: `--share:${share}` }, h("span", {}, label), " ", h("span", {}, figure));

/** Renders the first `limit` items, and a button that appends the rest. @type {<Item>(selector: string, items: Item[], limit: number, renderItem: (item: Item) => Child) => Child} */
function renderExpandableList(selector, items, limit, renderItem) {
  const list = h(selector, {}, items.slice(0, limit).map(renderItem));
  const onclick = () => {
    list.append(...h("div", {}, items.slice(limit).map(renderItem)).childNodes);
    footer.remove();
  };
  const footer = h("p.hint", {}, `${limit} of ${items.length.toLocaleString("en")} are shown. `,
    h("button.plain", { onclick }, "Show all"));
  return [list, items.length > limit && footer];
}

const lazyCallbacks = new Map();
const lazyObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) runLazyCallback(target);
}, { rootMargin: "100px" });

function runLazyCallback(target) {
  lazyCallbacks.get(target)?.();
  lazyCallbacks.delete(target);
  lazyObserver.unobserve(target);
}

/** Runs `callback` when `target` nears the viewport. Native lazy loading prefetches too far ahead to help. */
function loadWhenVisible(target, callback) {
  lazyCallbacks.set(target, callback);
  lazyObserver.observe(target);
  return target;
}

window.addEventListener("beforeprint", () => { for (const target of lazyCallbacks.keys()) runLazyCallback(target); });

/** @type {Record<string, (study: Study & Comparison, page: DOMStringMap) => unknown>} */
const views = {};

async function initView() {
  const view = document.getElementById("view");
  try {
    if (view) await views[String(view.dataset.view)](await loadData(view.dataset.source ?? "study"), view.dataset);
  } catch (error) {
    setChildren(view, renderError(error, initView)).hidden = false;
  }
}

const renderError = (error, retry) =>
  h("p.notice.warning", {}, `${error.message} `, h("button.plain", { onclick: retry }, "Try again"));

document.addEventListener("DOMContentLoaded", initView);
