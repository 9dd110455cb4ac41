// The message that is being written, with its images.

import { addButton, addElement, addImage, byId, setText } from "./dom.js";

const MAX_IMAGE_MIB = 20; // in base64, that still fits a request

let images = [];

export function getDraft() {
  return { text: byId("text").value, images };
}

export function setDraft(draft) {
  byId("text").value = draft.text;
  setImages(draft.images.filter((image) => image.url));
}

export function acceptImages() {
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = () => {
    attach([...byId("files").files]);
    byId("files").value = ""; // so that the same file can be chosen again
  };
  byId("text").onpaste = ({ clipboardData }) => {
    // Office programs copy a picture of the text along with it.
    const isRichText = ["text/plain", "text/html"].every((type) => clipboardData.types.includes(type));
    if (!isRichText) attach([...clipboardData.files]);
  };
  // By default, the browser would leave the page to show a dropped file.
  document.ondragover = document.ondrop = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (event.type === "drop") attach([...event.dataTransfer.files]);
  };
}

async function attach(files) {
  const problems = [];
  for (const file of files) {
    try {
      const image = await readImage(file);
      setImages([...images, image]);
    } catch (error) {
      problems.push(`${file.name} was not attached: ${error.message}`);
    }
  }
  setText(byId("problem"), problems.join(" "));
}

async function readImage(file) {
  if (byId("attach").hidden) throw new Error("this model takes only text.");
  if (!byId("files").accept.split(",").includes(file.type)) throw new Error("give a PNG, JPEG, WebP, GIF or BMP image.");
  if (file.size > MAX_IMAGE_MIB * 2 ** 20) throw new Error(`it is larger than ${MAX_IMAGE_MIB} MiB.`);
  try {
    (await createImageBitmap(file)).close();
    return { name: file.name, url: await readDataUrl(file) };
  } catch {
    throw new Error("it cannot be read as an image.");
  }
}

function readDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}

function setImages(newImages) {
  images = newImages;
  byId("attached").replaceChildren();
  for (const image of images) {
    const item = addElement(byId("attached"), "span");
    addImage(item, image);
    const button = addButton(item, "×", () => {
      setImages(images.filter((other) => other !== image));
      byId("text").focus();
    });
    button.ariaLabel = `Remove ${image.name}`;
  }
}
