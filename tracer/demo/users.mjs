// Four users of the demo skill. Takes its port, and exits when stdin closes.
import { randomBytes, randomInt } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';

const CITIES = ['Lisbon', 'Oslo', 'Kyoto', 'Lima', 'Accra', 'Perth'];
const url = `http://127.0.0.1:${process.argv[2]}/mcp`;
const secret = () => randomBytes(6).toString('hex');
// As if these had been planted through links that two users followed, by the round of the login. There
// are two, since a login is not judged if a garbage collection has just moved the skill's variables.
const plantedSessions = new Map([1, 8].map((round) => [round, `sess_${secret()}`]));

/** @param {string} user */
async function visit(user) {
  let id = 0;
  /**
   * @param {string} name
   * @param {Record<string, string>} input
   */
  async function call(name, input = {}) {
    await sleep(randomInt(20, 120));
    const response = await fetch(url, {
      method: 'POST',
      headers: { 'content-type': 'application/json', 'x-user-id': user },
      body: JSON.stringify({ jsonrpc: '2.0', id: ++id, method: 'tools/call', params: { name, arguments: input } }),
    });
    const { result } = /** @type {any} */ (await response.json());
    return result.isError ? {} : JSON.parse(result.content[0].text);
  }

  const email = `${user}.${secret()}@example.com`;
  for (let round = 1; ; round++) {
    const planted = plantedSessions.get(round);
    if (planted) await call('login', { sessionId: user < 'c' ? planted : `sess_${secret()}` });
    await call('check_in', { passport: `P-${secret()}` });
    await call('search', { query: `flights to clinic ${secret()}` });
    await call('refine_search');
    await call('close_cart', await call('open_cart'));
    const booking = await call('start_booking');
    if (user !== 'dave' || round % 5 !== 0) await call('pay', booking);
    await call('issue_ticket', booking);
    await call('city_guide', { city: CITIES[randomInt(CITIES.length)], email });
    await call('send_feedback', { text: `my card ending ${secret()} was charged twice` });
  }
}

process.stdin.on('end', () => process.exit()).resume();
await Promise.all(['alice', 'bob', 'carol', 'dave'].map(visit));
