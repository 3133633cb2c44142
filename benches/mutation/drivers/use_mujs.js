function Shape(name, sides) {
  this.name = name;
  this.sides = sides;
}
Shape.prototype.toString = function () { return this.name + "/" + this.sides; };

function counter(start) {
  return function () { return start += arguments.length; };
}

var kept = [];
for (var round = 0; round < 10; round++) {
  var words = [], table = {}, next = counter(round);
  for (var i = 1; i < 45; i++) words.push(new Array(i + 1).join(String.fromCharCode(97 + i * round % 26)) + round);
  words.sort(function (a, b) { return a < b ? 1 : a > b ? -1 : 0; });
  words.splice(3, 2, "\u00e9t\u00e9", words.shift());
  words.forEach(function (word, i) { table[word] = new Shape(word.toUpperCase(), next(i, i)); });
  for (var key in table) if (key.length % 3 == 0) delete table[key];
  Object.defineProperty(table, "size", {get: function () { return Object.keys(this).length; }, set: next});
  kept[round % 3] = {table: table, next: next, pattern: new RegExp("(a|b+)[0-" + round + "]{1,2}(?=\\s)", "gi")};

  var text = words.concat([1.5, null]).join(" ");
  print(text.replace(/([a-f]+)(\d)/g, "$2$1").split(/\s+/).slice(2, 9), text.match(kept[0].pattern), table.size);
  print(text.replace("z", function (it) { return it + it; }).substring(5, 70).trim().concat("!", round).toLowerCase());
  print(JSON.stringify(JSON.parse(JSON.stringify(table)), null, 2), encodeURIComponent(words[3]), table.absent);
  print((round / 7).toFixed(3), (round * 99).toString(2), parseFloat("1e3"), new Date(round * 1e10).toISOString());
  print(new Function("a", "b", "l: for (;;) { switch (b) { case 1: break l; default: return a + b; } }")(1, 2));
  print(eval("(function f(n) { with ({m: n}) return n ? f(m - 1) + '" + words[round] + "' : ''; })(12)"));
  print(String(new Shape("square", 4)), next.bind(null, 1).apply(null, words), kept[0].next(), String(counter));
  [function () { table.absent.field; }, function () { eval("1 +"); }, function () { new RegExp("(a"); },
   function () { JSON.parse("[1,"); }].forEach(function (it) {
    try { it(); } catch (error) { print(error); } finally { next(); }
  });
  gc();
}
