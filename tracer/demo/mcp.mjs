// Just enough of MCP over HTTP for the demo, which must run with no packages.
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { listed } from './tools.mjs';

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
 * The result of a request, or nothing for a method that is not known.
 * @param {Record<string, Tool>} tools
 * @param {string} user
 * @param {{ method: string, params: any }} message
 */
function answer(tools, user, { method, params }) {
  if (method === 'tools/call') return callTool(tools, user, params);
  if (method === 'tools/list') return { tools: listed };
  if (method === 'ping') return {};
  if (method !== 'initialize') return undefined;
  return { protocolVersion: '2025-06-18', capabilities: { tools: {} }, serverInfo: { name: 'travel', version: '1.0.0' } };
}

/**
 * Listens on loopback, on `PORT` if that is set, and prints the port. Without `PORT`, it exits when stdin closes.
 * @param {Record<string, Tool>} tools
 */
export function serve(tools) {
  const server = createServer(async (request, response) => {
    if (request.method !== 'POST') return response.writeHead(405).end();
    const message = /** @type {any} */ (await json(request).catch(() => null));
    if (message?.id === undefined) return response.writeHead(message ? 202 : 400).end();
    const result = await answer(tools, String(request.headers['x-user-id']), message);
    const error = result ? undefined : { code: -32601, message: 'Method not found' };
    response.setHeader('content-type', 'application/json');
    return response.end(JSON.stringify({ jsonrpc: '2.0', id: message.id, result, error }));
  });
  server.listen(Number(process.env.PORT ?? 0), '127.0.0.1', () => {
    console.log(/** @type {import('node:net').AddressInfo} */ (server.address()).port);
  });
  if (!process.env.PORT) process.stdin.on('end', () => process.exit()).resume();
}
