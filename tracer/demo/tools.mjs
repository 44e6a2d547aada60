// What `tools/list` says of the demo's tools. All of their arguments are strings.

/** @type {Record<string, [description: string, parameters: string[], isReadOnly?: boolean]>} */
const TOOLS = {
  check_in: ['Checks a traveller in', ['passport']],
  search: ['Searches for flights', ['query'], true],
  refine_search: ['Narrows the last search', [], true],
  open_cart: ['Opens a cart', []],
  close_cart: ['Closes a cart', ['cartId']],
  start_booking: ['Starts a booking', []],
  pay: ['Pays for a booking', ['bookingId']],
  issue_ticket: ['Issues the ticket of a booking', ['bookingId']],
  login: ['Logs in to a session', ['sessionId']],
  city_guide: ['Prepares a personal guide to a city', ['city', 'email'], true],
  send_feedback: ['Sends feedback, and shows the latest', ['text']],
};

export const listed = Object.entries(TOOLS).map(([name, [description, required, readOnlyHint = false]]) => {
  const properties = Object.fromEntries(required.map((parameter) => [parameter, { type: 'string' }]));
  return { name, description, inputSchema: { type: 'object', properties, required }, annotations: { readOnlyHint } };
});
