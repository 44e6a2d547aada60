// The correct twin of skill.mjs: the same tools, with each of its faults fixed.
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { serve } from './mcp.mjs';

const MAX_ENTRIES = 50;

/** @typedef {{ user: string, paid?: boolean }} Owned */

/** @type {Map<string, string>} */
const lastSearches = new Map();
/** @type {Map<string, Owned>} */
const carts = new Map();
/** @type {Map<string, Owned>} */
const bookings = new Map();
/** @type {Map<string, Owned>} */
const sessions = new Map();
/** @type {Map<string, { city: string, preparedFor: string, deliverTo: string }>} */
const guides = new Map();
/** @type {Map<string, { user: string, text: string }[]>} */
const feedback = new Map();

/**
 * @template T
 * @param {Map<string, T>} store
 * @param {string} key
 * @param {T} entry
 */
function keep(store, key, entry) {
  store.set(key, entry);
  if (store.size > MAX_ENTRIES) store.delete([...store.keys()][0]);
  return key;
}

/**
 * @param {Map<string, Owned>} store
 * @param {string} user
 * @param {string} id
 */
function lookUp(store, user, id) {
  const entry = store.get(id);
  if (entry?.user !== user) throw new Error('not found');
  return entry;
}

serve({
  async check_in(user, { passport }) {
    const traveller = { user, passport };
    await sleep(30);
    return { boardingPass: traveller };
  },

  search(user, { query }) {
    keep(lastSearches, user, query);
    return { flights: 3 };
  },
  refine_search: (user) => ({ refined: lastSearches.get(user) }),

  open_cart: (user) => ({ cartId: keep(carts, `cart-${randomUUID()}`, { user }) }),
  close_cart(user, { cartId }) {
    lookUp(carts, user, cartId);
    return { closed: carts.delete(cartId) };
  },

  start_booking: (user) => ({ bookingId: keep(bookings, `bk_${randomUUID()}`, { user, paid: false }) }),
  pay(user, { bookingId }) {
    lookUp(bookings, user, bookingId).paid = true;
    return { paid: true };
  },
  issue_ticket(user, { bookingId }) {
    if (!lookUp(bookings, user, bookingId).paid) throw new Error('not paid');
    return { issued: bookings.delete(bookingId) };
  },

  login: (user) => ({ sessionId: keep(sessions, `sess_${randomUUID()}`, { user }) }),

  async city_guide(user, { city, email }) {
    const key = JSON.stringify([user, city]);
    if (!guides.has(key)) {
      await sleep(5);
      keep(guides, key, { city, preparedFor: user, deliverTo: email });
    }
    return guides.get(key);
  },

  send_feedback(user, { text }) {
    const recent = [...(feedback.get(user) ?? []), { user, text }].slice(-3);
    keep(feedback, user, recent);
    return { recent };
  },
});
