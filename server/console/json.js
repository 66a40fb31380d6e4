// A JSON parser that preserves each value's source text. JSON.parse rounds large numbers and reorders integer keys.

/**
 * @typedef {object} JsonNode
 * @property {string} raw The value's source text.
 * @property {JsonNode} [key] The member name, if the parent is an object.
 * @property {JsonNode[]} children The members of an object, or the elements of an array.
 */

/**
 * Parses `text` into a tree of nodes, without validating it.
 * @param {string} text Valid JSON.
 * @returns {JsonNode}
 */
export function parseJson(text) {
  let offset = 0;
  const skipSeparators = () => {
    while (/[\s,:]/.test(text.charAt(offset))) offset++;
  };
  /** @returns {JsonNode} */
  const parseValue = () => {
    skipSeparators();
    const startOffset = offset;
    const firstCharacter = text[offset];
    offset++;
    const children = [];
    if (firstCharacter === "{" || firstCharacter === "[") {
      skipSeparators();
      while (offset < text.length && !"}]".includes(text[offset])) {
        const key = firstCharacter === "{" ? parseValue() : undefined;
        children.push({ ...parseValue(), key });
        skipSeparators();
      }
      offset++;
    } else if (firstCharacter === '"') {
      while (offset < text.length && text[offset] !== '"') offset += text[offset] === "\\" ? 2 : 1;
      offset++;
    } else {
      while (/[\w.+-]/.test(text.charAt(offset))) offset++;
    }
    return { raw: text.slice(startOffset, offset), children };
  };
  return parseValue();
}

/**
 * Returns true unless `node` is an object or an array.
 * @param {JsonNode} node
 */
export const isScalar = (node) => !"{[".includes(node.raw[0]);

/**
 * Returns the decoded value of a string node, or the source text of any other node.
 * @param {JsonNode} node
 * @returns {string}
 */
export const getNodeText = (node) => (node.raw[0] === '"' ? JSON.parse(node.raw) : node.raw);

/**
 * Returns the member of `object` called `name`, or undefined.
 * @param {JsonNode} object
 * @param {string} name
 */
export const findMember = (object, name) => object.children.find(({ key }) => key && getNodeText(key) === name);

/**
 * Returns the dotted path of `child`, in filter syntax. An array element has the path of its array.
 * @param {string} parentPath
 * @param {JsonNode} child
 */
export function getChildPath(parentPath, { key }) {
  if (!key) return parentPath;
  return parentPath ? `${parentPath}.${getNodeText(key)}` : getNodeText(key);
}

/**
 * Yields the path and text of every scalar under `node`, in source order.
 * @param {JsonNode} node
 * @returns {Generator<[path: string, text: string]>}
 */
export function* iterateScalars(node, path = "") {
  if (isScalar(node)) yield [path, getNodeText(node)];
  for (const child of node.children) yield* iterateScalars(child, getChildPath(path, child));
}

/**
 * Returns the payload of `receipt` if it is a DSSE envelope around a JSON object or array, and otherwise undefined.
 * @param {JsonNode} receipt
 */
export function decodeDssePayload(receipt) {
  const encodedPayload = findMember(receipt, "payloadType") && findMember(receipt, "payload");
  if (!encodedPayload) return undefined;
  try {
    const binary = atob(getNodeText(encodedPayload).replaceAll("-", "+").replaceAll("_", "/"));
    const text = new TextDecoder().decode(Uint8Array.from(binary, (byte) => byte.charCodeAt(0)));
    return JSON.parse(text) instanceof Object ? parseJson(text) : undefined;
  } catch {
    return undefined;
  }
}
