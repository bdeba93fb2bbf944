// Elements are built from text nodes, so a label can never become markup.

export const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "tone") element.style.setProperty("--tone", value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace an element's children only if they differ, which keeps focus and clicks alive. */
export function updateChildren(element, ...children) {
  const draft = html("div", {}, children);
  if (draft.innerHTML !== element.innerHTML) element.replaceChildren(...draft.childNodes);
}

/** Make a group of buttons a single choice. Returns a function that reads it. */
export function bindRadioGroup(group, onChange) {
  group.addEventListener("click", ({ target }) => {
    if (!target.value) return;
    for (const button of group.children) button.setAttribute("aria-pressed", button === target);
    onChange();
  });
  return () => group.querySelector("[aria-pressed=true]").value;
}

/** Pass a form's values to `onSubmit`. Its error is shown in the form's `.error`; success resets the form. */
export function bindForm(form, onSubmit) {
  const [button, errorElement] = ["button", ".error"].map((selector) => form.querySelector(selector));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    button.disabled = true;
    errorElement.textContent = "";
    try {
      await onSubmit(Object.fromEntries(new FormData(form)));
      form.reset();
    } catch (error) {
      errorElement.textContent = error.message;
    }
    button.disabled = false;
  });
}

/** Give `list` one child for each of `items`, by `key`. A child is kept, so its image and its clicks survive. */
export function updateKeyedChildren(list, items, createChild, updateChild) {
  const previous = new Map([...list.children].map((child) => [child.dataset.key, child]));
  items.forEach((item, index) => {
    const child = previous.get(item.key) ?? createChild(item.key);
    previous.delete(item.key);
    child.dataset.key = item.key;
    updateChild(child, item);
    if (list.children[index] !== child) list.insertBefore(child, list.children[index] ?? null);
  });
  while (list.children.length > items.length) list.lastChild.remove();
}
