// The content security policy forbids style attributes, so pages give bars' sizes as data.
const SIZE = /(width|left|flex|--load):([\d.]+%?)/g;

export function applySizes(root) {
  for (const element of root.querySelectorAll("[data-sizes]")) {
    for (const [, name, value] of element.dataset.sizes.matchAll(SIZE)) element.style.setProperty(name, value);
  }
}
