// A travel-booking skill with eight faults. Each works for one user and fails for several.
import { setTimeout as sleep } from 'node:timers/promises';
import { serve } from './mcp.mjs';

/** @type {{ user: string, passport: string } | undefined} */
let traveller;
/** @type {string | undefined} */
let lastSearch;
let cartCount = 1000;
/** @type {Map<string, { user: string }>} */
const carts = new Map();
/** @type {Map<string, { user: string, paid: boolean }>} */
const bookings = new Map();
/** @type {Map<string, { user: string }>} */
const sessions = new Map();
/** @type {Map<string, { city: string, preparedFor: string, deliverTo: string }>} */
const guides = new Map();
/** @type {{ user: string, text: string }[]} */
const feedback = [];

function makeBookingId() {
  return `bk_${Math.random().toString(36).slice(2)}`;
}

/**
 * @template T
 * @param {Map<string, T>} store
 * @param {string} id
 */
function lookUp(store, id) {
  const entry = store.get(id);
  if (!entry) throw new Error('not found');
  return entry;
}

serve({
  // Another request can replace the traveller during the wait.
  async check_in(user, { passport }) {
    traveller = { user, passport };
    await sleep(30);
    return { boardingPass: traveller };
  },

  // The follow-up gets the search of whoever came last.
  search(_user, { query }) {
    lastSearch = query;
    return { flights: 3 };
  },
  refine_search() {
    return { refined: lastSearch };
  },

  // Anyone can count to the next cart's id.
  open_cart(user) {
    const cartId = `cart-${++cartCount}`;
    carts.set(cartId, { user });
    return { cartId };
  },
  close_cart(_user, { cartId }) {
    lookUp(carts, cartId);
    return { closed: carts.delete(cartId) };
  },

  // The id can be predicted, and nothing checks that the ticket was paid for.
  start_booking(user) {
    const bookingId = makeBookingId();
    bookings.set(bookingId, { user, paid: false });
    return { bookingId };
  },
  pay(_user, { bookingId }) {
    lookUp(bookings, bookingId).paid = true;
    return { paid: true };
  },
  issue_ticket(_user, { bookingId }) {
    lookUp(bookings, bookingId);
    return { issued: bookings.delete(bookingId) };
  },

  // The client chooses the id of the session that it logs in to.
  login(user, { sessionId }) {
    sessions.set(sessionId, { user });
    return { sessionId };
  },

  // A personal guide is cached under the city alone.
  async city_guide(user, { city, email }) {
    if (!guides.has(city)) {
      await sleep(5);
      guides.set(city, { city, preparedFor: user, deliverTo: email });
    }
    return guides.get(city);
  },

  // Everyone's feedback is kept for ever, and shown to the next user.
  send_feedback(user, { text }) {
    feedback.push({ user, text });
    return { recent: feedback.slice(-3) };
  },
});
