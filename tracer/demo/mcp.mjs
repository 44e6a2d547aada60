// Just enough of MCP over HTTP for the demo, which must run with no packages.
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';

/** @typedef {(user: string, input: Record<string, string>) => unknown} Tool */

/**
 * @param {Record<string, Tool>} tools
 * @param {string} user
 * @param {{ name: string, arguments: Record<string, string> }} call
 */
async function callTool(tools, user, call) {
  try {
    const text = JSON.stringify(await tools[call.name](user, call.arguments));
    return { content: [{ type: 'text', text }] };
  } catch (error) {
    return { content: [{ type: 'text', text: String(error) }], isError: true };
  }
}

/**
 * Listens on loopback, prints the port, and exits when stdin closes.
 * @param {Record<string, Tool>} tools
 */
export function serve(tools) {
  const server = createServer(async (request, response) => {
    const { id, params } = /** @type {any} */ (await json(request));
    const result = await callTool(tools, String(request.headers['x-user-id']), params);
    response.setHeader('content-type', 'application/json');
    response.end(JSON.stringify({ jsonrpc: '2.0', id, result }));
  });
  server.listen(0, '127.0.0.1', () => {
    console.log(/** @type {import('node:net').AddressInfo} */ (server.address()).port);
  });
  process.stdin.on('end', () => process.exit()).resume();
}
