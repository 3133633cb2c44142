local function depth(n, ...)
  if n == 0 then return select("#", ...) end
  local mine = n
  local function bump() mine = mine + 1 end
  local below = depth(n - 1, n, ...)
  bump()
  return below + mine
end

local Point = {}
Point.__index = function(_, key) return depth(12) .. key end
Point.__add = function(a, b) return setmetatable({x = a.x + b.x + depth(20)}, Point) end
Point.__concat = function(a, b) return tostring(a.x) .. b end
Point.__call = function(self, n) return self.x + n end
Point.__close = function() depth(25) end

local kept, weak, notes = {}, setmetatable({}, {__mode = "v"}), setmetatable({}, {__mode = "k"})
for round = 1, 12 do
  if round == 7 then collectgarbage("generational") else collectgarbage("step") end
  local words = {}
  for i = 1, 50 do words[#words + 1] = string.rep(string.char(97 + i * round % 26), i) .. round end
  table.sort(words, function(a, b) return a > b end)
  table.insert(words, 3, table.remove(words))
  local text = table.concat(words, " ")
  local counts = {}
  for word in text:gmatch("%a+") do counts[word] = {#word, word:upper():reverse()} end
  for key, value in pairs(counts) do weak[key], notes[value] = value, {key} end
  kept[round % 4 + 1] = counts
  print(text:gsub("(%a)(%d+)", function(a, b) return b .. a end), text:find("z+%d", 5), text:byte(1, 60))
  print(("%5d %q %.3f %s"):format(round, words[1], round / 7, utf8.char(233, 8364)), table.unpack(words))
  print(string.unpack("i4z", string.pack("i4z", round, words[2])), tonumber("0x1p4"), tonumber("x"))

  local lines = {"local t, up = {}, 0"}
  for i = 1, 12 do
    lines[#lines + 1] = ("local function f%d(a, ...) for j = 1, 3 do if j > a then goto done end up = up + j end "
      .. "::done:: return {a, name = '%s', %d.5, ...} end t[%d] = f%d(%d)"):format(i, words[i], i, i, i, i)
  end
  local chunk = load(table.concat(lines, "\n") .. " return t")
  print(#load(string.dump(chunk, round % 2 == 0))(), load("return 1 +"))

  local worker = coroutine.wrap(function(n)
    local point <close> = setmetatable({x = n}, Point)
    while n do n = coroutine.yield((point + point)(n), point.absent, point .. "!", depth(n)) end
  end)
  for i = 1, 4 do print(worker(i * 12)) end
  worker(nil)
  local idle = coroutine.create(function() local t = {} kept.peek = function() return t end coroutine.yield() end)
  coroutine.resume(idle)
  if round % 2 == 0 then coroutine.close(idle) end
  setmetatable({}, {__gc = function(it) kept.last = it end})
  print(pcall(error, {}), pcall(string.rep), xpcall(function() return words.absent.field end, debug.traceback))
  print(kept.peek(), debug.getinfo(depth, "SlL").short_src, io.open("/absent/file"))
end
